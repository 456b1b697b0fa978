//! Any text is refused in one short line, or is an expression whose own text parses back to it.

#![no_main]

use stream_executor_sdk::expr::{Expr, Scope};

const INPUTS: &[&str] = &["a", "b", "e", "é", "min"];

libfuzzer_sys::fuzz_target!(|text: &str| {
    for integer in [false, true] {
        let scope = Scope { inputs: INPUTS, rank: 2, integer };
        match Expr::parse(text, scope) {
            Ok(expr) => {
                assert!((1..=expr.steps().len()).contains(&expr.depth()));
                let written = expr.to_text(|input| INPUTS[input].to_owned());
                if written.len() <= Expr::MAX_BYTES {
                    assert_eq!(Expr::parse(&written, scope), Ok(expr), "{written}");
                }
            }
            Err(message) => {
                assert!(message.len() < 1000 && !message.contains(char::is_control), "{message}");
            }
        }
    }
});
