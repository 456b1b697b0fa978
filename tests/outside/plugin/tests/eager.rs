//! A host uses the plugin through plans and streams.

use stream_executor::DType::{F32, I32};
use stream_executor::{Descriptor, Error, Kind, Layout, Registry, Result};

fn loaded() -> Result<Registry> {
    // Cargo builds the shared library beside the test.
    let library = std::env::current_exe().unwrap().with_file_name("libabacus.so");
    let mut registry = Registry::new();
    // SAFETY: the library is this crate, which is built on the SDK.
    unsafe { registry.load(library) }?;
    Ok(registry)
}

fn sort() -> Descriptor {
    Descriptor::new("sort").read("x", Layout::dense(I32, [4])).write("out", Layout::dense(I32, [4]))
}

fn launch(registry: &Registry, descriptor: &Descriptor) -> Result<Vec<i32>> {
    let device = registry.open("abacus")?;
    let plan = device.library(&Kind::new("sorting"))?.plan(descriptor)?;
    let (x, mut out) = (device.upload(&[3, -1, 4, 1])?, device.zeros(I32, 4)?);
    device.stream()?.launch(&plan, &[("x", &x)], &mut [("out", &mut out)])?;
    out.to_vec()
}

#[test]
fn it_sorts_when_loaded() -> Result<()> {
    let registry = loaded()?;
    assert_eq!(registry.platforms(), ["abacus"]);
    assert_eq!(launch(&registry, &sort())?, [-1, 1, 3, 4]);
    assert_eq!(launch(&registry, &sort().set("descending", true))?, [4, 3, 1, -1]);
    Ok(())
}

#[test]
fn it_sorts_when_linked() -> Result<()> {
    use abacus as _;
    assert_eq!(launch(&Registry::discover()?, &sort())?, [-1, 1, 3, 4]);
    Ok(())
}

#[test]
fn it_refuses_what_it_does_not_know() -> Result<()> {
    let registry = loaded()?;
    let of = |x| Descriptor::new("sort").read("x", x).write("out", Layout::dense(I32, [4]));
    for descriptor in [
        Descriptor::new("shuffle"),
        sort().set("stable", true),
        sort().read("keys", Layout::dense(I32, [4])),
        of(Layout::dense(F32, [4])),
        of(Layout::dense(I32, [5])),
        of(Layout::strided(I32, [4], [0])),
    ] {
        let outcome = launch(&registry, &descriptor);
        assert!(matches!(outcome, Err(Error::Unsupported { .. })), "{descriptor}: {outcome:?}");
    }
    assert!(matches!(registry.open("abacus")?.blas(), Err(Error::KindNotRegistered { .. })));
    Ok(())
}
