//! Copies the Rust blocks of the manual into files that `main.rs` includes.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=../../docs");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets it"));
    // The file of a block that has left the manual must not keep its test passing.
    fs::remove_dir_all(&out)?;
    fs::create_dir(&out)?;
    for entry in fs::read_dir("../../docs")? {
        let path = entry?.path();
        let Some(page) = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".md"))
        else {
            continue;
        };
        let text = fs::read_to_string(&path)?;
        let blocks: Vec<_> =
            text.split("```rust\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
        fs::write(out.join(format!("{page}.rs")), blocks.concat())?;
        for (block, number) in blocks.iter().zip(1..) {
            fs::write(out.join(format!("{page}-{number}-items.rs")), block)?;
            fs::write(out.join(format!("{page}-{number}.rs")), format!("{{\n{block}}}"))?;
        }
    }
    Ok(())
}
