//! Adds the listeners that were created through the router API, which exist only in the store, to the configuration.

use std::path::Path;

use super::access::StateAccess;
use super::config::{Config, ConfigOutline};
use super::exit_status::CommandError;
use super::output::print_diagnostic;
use crate::diagnostics::{Error, Result};
use crate::pipeline::ListenerOutline;
use crate::router::{Catalog, Keyring, list_jobs};

/// Returns `config` with the valid router listeners added, and the errors of the invalid ones.
pub async fn merge_into_config(config: Config) -> (Config, Vec<Error>) {
    let Some(settings) = &config.router else { return (config, Vec::new()) };
    let catalog_future = async {
        let mut catalog = load_catalog(StateAccess::open_existing_store(&config.agent.store).await?.as_ref()).await?;
        catalog.decrypt_passwords(&mut Keyring::from_secrets(&settings.encryption_secrets)).await.map(|_| catalog)
    };
    let results = match catalog_future.await {
        Ok(catalog) => list_jobs(&catalog).map(|job| job.build_recorded_listener(settings)).collect(),
        Err(error) => vec![Err(error)],
    };
    (
        Config { agent: config.agent.with_listeners(results.iter().flatten().cloned()), ..config },
        results.into_iter().filter_map(Result::err).collect(),
    )
}

/// Loads `config_file` and adds the router listeners. Prints a warning for each invalid one.
pub async fn load_config(config_file: &Path) -> Result<Config, CommandError> {
    let (config, errors) = merge_into_config(Config::from_file(config_file)?).await;
    errors.iter().for_each(|error| print_diagnostic(format_args!("warning: {error}")));
    Ok(config)
}

/// Loads the outline of `config_file` and adds the router listeners. Requires no secrets.
pub async fn load_outline(config_file: &Path) -> Result<ConfigOutline, CommandError> {
    let mut outline = ConfigOutline::from_file(config_file)?;
    if outline.has_router {
        let access = StateAccess::open_existing_store(&outline.store).await?;
        merge_into_outline(&mut outline, access.as_ref()).await?;
    }
    Ok(outline)
}

/// Does nothing if `access` is `None` or the router is not configured.
pub async fn merge_into_outline(outline: &mut ConfigOutline, access: Option<&StateAccess>) -> Result<()> {
    let catalog = load_catalog(access.filter(|_| outline.has_router)).await?;
    outline
        .listeners
        .extend(list_jobs(&catalog).map(|job| ListenerOutline { name: job.get_listener_name(), ..Default::default() }));
    Ok(())
}

async fn load_catalog(access: Option<&StateAccess>) -> Result<Catalog> {
    match access {
        Some(access) => Catalog::load_from_store(&access.store).await,
        None => Ok(Catalog::default()),
    }
}
