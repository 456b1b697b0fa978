//! How each thunk is computed, and when it ran.

use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};
use stream_executor::program::ThunkInfo;
use stream_executor::{Executable, Pass, Result, replace_file};

fn fields(position: usize, thunk: &ThunkInfo) -> Value {
    json!({
        "position": position,
        "name": thunk.name,
        "op": thunk.op,
        "planned_op": thunk.planned_op,
        "provider": thunk.provider,
        "algorithm": thunk.algorithm,
        "workspace_bytes": thunk.workspace_bytes,
        "fused_into": thunk.fused_into,
        "removed_by": thunk.removed_by.map(Pass::name),
        "in_graph": thunk.is_in_graph,
    })
}

pub fn json(thunks: &[ThunkInfo]) -> Value {
    thunks.iter().enumerate().map(|(position, thunk)| fields(position, thunk)).collect()
}

/// The thunk's algorithm, or why an execution does not launch it.
fn algorithm(thunk: &ThunkInfo) -> String {
    match (thunk.removed_by, thunk.fused_into) {
        (Some(pass), _) => format!("gone: {pass}"),
        (None, Some(later)) => format!("fused into {later}"),
        (None, None) => thunk.algorithm.clone(),
    }
}

pub fn table(thunks: &[ThunkInfo]) -> String {
    let row = |[position, op, provider, algorithm, workspace, graph, name]: [&str; 7]| {
        let row = format!(
            "{position:>6}  {op:16}  {provider:8}  {algorithm:27}  {workspace:>10}  {graph:5}  {name}"
        );
        format!("{}\n", row.trim_end())
    };
    let rows = thunks.iter().enumerate().map(|(position, thunk)| {
        row([
            &position.to_string(),
            if thunk.is_launched() { &thunk.planned_op } else { &thunk.op },
            &thunk.provider,
            &algorithm(thunk),
            &thunk.workspace_bytes.to_string(),
            if thunk.is_in_graph { "yes" } else { "no" },
            &thunk.name.as_deref().unwrap_or_default().escape_debug().to_string(),
        ])
    });
    row(["thunk", "op", "provider", "algorithm", "workspace", "graph", "name"])
        + &rows.collect::<String>()
}

/// Writes Chrome's trace format, which Perfetto opens, with a track for each replica.
pub fn save_trace<'a>(
    path: &Path,
    replicas: impl Iterator<Item = (&'a Executable, &'a [Range<Duration>])>,
) -> Result<()> {
    let microseconds = |time: Duration| time.as_nanos() as f64 / 1e3;
    let mut events = Vec::new();
    for ((executable, spans), track) in replicas.zip(1..) {
        let name = json!({"name": executable.device().to_string()});
        events
            .push(json!({"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": name}));
        for (position, (thunk, span)) in executable.thunks().iter().zip(spans).enumerate() {
            if !thunk.is_launched() {
                continue;
            }
            events.push(json!({
                "ph": "X",
                "name": thunk.name.as_ref().unwrap_or(&thunk.op),
                "cat": thunk.op,
                "pid": 1,
                "tid": track,
                "ts": microseconds(span.start),
                "dur": microseconds(span.end.saturating_sub(span.start)),
                "args": fields(position, thunk),
            }));
        }
    }
    let text = json!({"traceEvents": events}).to_string();
    replace_file(path, |mut file| file.write_all(text.as_bytes()))
}
