# shellcheck shell=bash
# For the scripts that build away from the repository: $root, an empty $work, and one target folder.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Not the workspace's own, whose plugin libraries these builds would overwrite.
export CARGO_TARGET_DIR=$root/target/outside
export CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0
# Only other projects' crates are reused. Cargo takes ours from another commit or script as fresh.
cargo clean -q --workspace --manifest-path "$root/Cargo.toml"

step() { printf '\n-- %s\n' "$*"; "$@"; }
