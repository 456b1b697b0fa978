//! One line on a terminal that says what a long command is doing.

use std::io::{self, IsTerminal, Write};

/// Replaces the line. If a plugin hangs or crashes, the last line stays and says where.
pub fn show(line: &str) {
    if io::stderr().is_terminal() {
        _ = write!(io::stderr(), "\r\x1b[K{line}");
    }
}
