//! Assigns listeners to agents. Every agent computes the same result from the same snapshot, and applies its own part.

use std::collections::{BTreeMap, BTreeSet};

/// Identifies an agent by the PostgreSQL backend process id of its session.
pub type AgentId = i32;
/// Identifies a listener by the key of its advisory lock.
pub type ListenerId = i32;

/// Distributes listeners evenly over the agents in `offers`, with as few reassignments as possible.
/// A listener whose holder does not offer it is omitted from the result.
pub fn assign_listeners(
    offers: &BTreeMap<AgentId, BTreeSet<ListenerId>>,
    holders: &BTreeMap<ListenerId, AgentId>,
) -> BTreeMap<ListenerId, AgentId> {
    let offered_ids: BTreeSet<ListenerId> = offers.values().flatten().copied().collect();
    let mut assignments = holders.clone();
    assignments.retain(|listener, agent| offers.get(agent).is_some_and(|offer| offer.contains(listener)));
    let mut listener_counts: BTreeMap<AgentId, usize> = offers.keys().map(|agent| (*agent, 0)).collect();
    assignments.values().for_each(|agent| *listener_counts.entry(*agent).or_default() += 1);
    let get_candidates =
        |listener| offers.iter().filter(move |(_, offer)| offer.contains(&listener)).map(|(agent, _)| *agent);
    let find_least_loaded = |listener, listener_counts: &BTreeMap<AgentId, usize>| {
        get_candidates(listener).min_by_key(|agent| listener_counts[agent])
    };

    for &listener in offered_ids.iter().filter(|listener| !holders.contains_key(listener)) {
        if let Some(agent) = find_least_loaded(listener, &listener_counts) {
            assignments.insert(listener, agent);
            *listener_counts.entry(agent).or_default() += 1;
        }
    }
    // Always move from the most loaded agent, so that no agent releases a listener that it would later regain.
    loop {
        let mut agents_by_load: Vec<AgentId> = listener_counts.keys().copied().collect();
        agents_by_load.sort_by_key(|agent| std::cmp::Reverse(listener_counts[agent]));
        let next_move = agents_by_load.into_iter().find_map(|source_agent| {
            assignments.iter().filter(|(_, agent)| **agent == source_agent).find_map(|(&listener, _)| {
                find_least_loaded(listener, &listener_counts)
                    .filter(|destination_agent| listener_counts[destination_agent] + 1 < listener_counts[&source_agent])
                    .map(|destination_agent| (listener, source_agent, destination_agent))
            })
        });
        let Some((listener, source_agent, destination_agent)) = next_move else { return assignments };
        assignments.insert(listener, destination_agent);
        *listener_counts.entry(source_agent).or_default() -= 1;
        *listener_counts.entry(destination_agent).or_default() += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn assignment_is_balanced_minimal_and_stable_for_any_initial_holders() {
        let mut random = fastrand::Rng::with_seed(9);
        for _ in 0..300 {
            let (agent_count, listener_count) = (random.i32(1..7), random.i32(0..40));
            let offers = (0..agent_count).map(|agent| (agent, (0..listener_count).collect())).collect();
            let held_count = random.i32(0..=listener_count);
            let holder_count = random.i32(1..=agent_count);
            let holders: BTreeMap<_, _> =
                (0..held_count).map(|listener| (listener, random.i32(0..holder_count))).collect();
            let assignments = assign_listeners(&offers, &holders);
            let count_listeners =
                |owners: &BTreeMap<i32, i32>, agent| owners.values().filter(|holder| **holder == agent).count();
            let listener_counts: Vec<usize> =
                (0..agent_count).map(|agent| count_listeners(&assignments, agent)).collect();
            assert_eq!(assignments.len(), listener_count as usize);
            assert!(
                listener_counts.iter().max().unwrap() - listener_counts.iter().min().unwrap() <= 1,
                "{listener_counts:?}"
            );
            let moved_count = holders.iter().filter(|(listener, agent)| assignments[listener] != **agent).count();
            let surplus_counts = (0..agent_count)
                .map(|agent| count_listeners(&holders, agent).saturating_sub(count_listeners(&assignments, agent)));
            assert_eq!(moved_count, surplus_counts.sum::<usize>());
            assert_eq!(assign_listeners(&offers, &assignments), assignments);
        }
    }

    #[test]
    fn assignment_requires_offer_and_excludes_listeners_of_unknown_holders() {
        let offers = BTreeMap::from([(1, BTreeSet::from([1, 2, 3, 4, 5])), (2, BTreeSet::from([4]))]);
        let assignments = assign_listeners(&offers, &BTreeMap::from([(4, 1), (5, 9)]));
        assert_eq!(assignments, BTreeMap::from([(1, 1), (2, 1), (3, 1), (4, 2)]));
    }
}
