//! `rowcast man` and `rowcast completions`, both generated from the clap definition.

use std::io;

use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use super::exit_status::{CommandResult, EXIT_STATUS_HELP, ExitStatus};
use super::output::print_raw_line;
use crate::diagnostics::Error;

const FILE_DESCRIPTIONS: [(&str, &str); 5] = [
    ("/etc/rowcast/application.conf", "The service's configuration."),
    ("/etc/rowcast/secrets.env", "NAME=value lines, for ${NAME} in the configuration."),
    ("/var/lib/rowcast", "Positions and dead letters."),
    ("/var/log/rowcast/application.log", "The log."),
    ("/usr/share/doc/rowcast", "The manual, with every setting."),
];

#[derive(clap::Args)]
pub struct CompletionArgs {
    shell: clap_complete::Shell,
}

/// Writes the completion script for `args.shell` to standard output.
pub fn print_completions(args: CompletionArgs, mut cli: clap::Command) -> CommandResult {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut cli, "rowcast", &mut script);
    print_raw_line(script.trim_ascii_end());
    Ok(ExitStatus::Success)
}

/// Writes the man page to standard output, in roff format.
pub fn print_man_page(cli: clap::Command) -> CommandResult {
    let page = render_man_page(cli)
        .map_err(|error| Error::new(format!("cannot render the man page: {error}"), "use --help"))?;
    print_raw_line(page.trim_ascii_end());
    Ok(ExitStatus::Success)
}

/// Renders all commands on one page. By default, clap_mangen refers to a separate page per command.
fn render_man_page(cli: clap::Command) -> io::Result<Vec<u8>> {
    let mut cli = cli.disable_help_subcommand(true);
    cli.build();
    let (man, mut page) = (Man::new(cli.clone()), Vec::new());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_options_section(&mut page)?;
    let mut custom_sections = Roff::new();
    custom_sections.control("SH", ["COMMANDS"]);
    describe_commands(&cli, &mut custom_sections);
    custom_sections.control("SH", ["FILES"]);
    FILE_DESCRIPTIONS.iter().for_each(|(path, description)| write_entry(&mut custom_sections, path, description));
    custom_sections.control("SH", ["EXIT STATUS"]).text([roman(EXIT_STATUS_HELP)]);
    custom_sections.to_writer(&mut page)?;
    Ok(page)
}

fn describe_commands(parent: &clap::Command, page: &mut Roff) {
    for command in parent.get_subcommands().filter(|command| !command.is_hide_set()) {
        if command.has_subcommands() {
            describe_commands(command, page);
            continue;
        }
        let usage = command.clone().render_usage().to_string().replace("Usage: ", "");
        write_entry(
            page,
            &usage,
            &format!("{}. {}", to_plain_text(command.get_about()), to_plain_text(command.get_after_help())),
        );
        page.control("RS", []);
        let is_command_specific =
            |arg: &&clap::Arg| !arg.is_global_set() && !arg.is_hide_set() && arg.get_id() != "help";
        for arg in command.get_arguments().filter(is_command_specific).filter(|arg| arg.get_help().is_some()) {
            write_entry(page, &arg.to_string(), &to_plain_text(arg.get_help()));
        }
        page.control("RE", []);
    }
}

fn write_entry(page: &mut Roff, term: &str, description: &str) {
    page.control("TP", []).text([bold(term)]).text([roman(description.trim())]);
}

fn to_plain_text(text: Option<&clap::builder::StyledStr>) -> String {
    text.map(ToString::to_string).unwrap_or_default()
}
