//! Puts the nodes of a graph in an order in which they can run, and drops those that need not.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use stream_executor::{Error, Result};

use super::{Node, ValueId};

/// The nodes that `outputs` depend on. They keep their order wherever that is a valid one.
pub(super) fn live_nodes(nodes: Vec<Node>, outputs: &[ValueId]) -> Result<Vec<Node>> {
    let mut producers = HashMap::new();
    for (index, node) in nodes.iter().enumerate() {
        producers.extend(node.outputs.iter().flatten().map(|&output| (output, index)));
    }

    // For each live node, the number of its reads that other nodes have yet to produce.
    let mut waiting_for = vec![None; nodes.len()];
    let mut readers = vec![Vec::new(); nodes.len()];
    let mut ready = BinaryHeap::new();
    let mut pending: Vec<_> = outputs.iter().filter_map(|it| producers.get(it).copied()).collect();
    while let Some(index) = pending.pop() {
        if waiting_for[index].is_some() {
            continue;
        }
        let mut count = 0usize;
        for &producer in nodes[index].reads().filter_map(|value| producers.get(&value)) {
            readers[producer].push(index);
            pending.push(producer);
            count += 1;
        }
        waiting_for[index] = Some(count);
        if count == 0 {
            ready.push(Reverse(index));
        }
    }

    let mut nodes: Vec<_> = nodes.into_iter().map(Some).collect();
    let mut ordered = Vec::new();
    while let Some(Reverse(index)) = ready.pop() {
        ordered.extend(nodes[index].take());
        for &reader in &readers[index] {
            waiting_for[reader] = waiting_for[reader].map(|count| count - 1);
            if waiting_for[reader] == Some(0) {
                ready.push(Reverse(reader));
            }
        }
    }
    match nodes.iter().zip(waiting_for).find_map(|(node, count)| count.and(node.as_ref())) {
        Some(stuck) => Err(Error::program(stuck.place(), "it depends on a cycle of nodes")),
        None => Ok(ordered),
    }
}
