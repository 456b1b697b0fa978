//! The compiler's passes, as a host sees them.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use stream_executor::DType::{F32, U8};
use stream_executor::program::{Store, ThunkInfo};
use stream_executor::{
    Device, Error, Executable, Kind, Options, Pass, Program, ProgramBuilder, Registry, Tensor,
    Tensors,
};
use stream_executor_mock::{CallKind, MockPlatform};

use crate::random_programs::{self, run};
use crate::support::{cpu, execute, mock, warnings};

fn is_work_of(pass: Pass, thunk: &ThunkInfo) -> bool {
    thunk.removed_by == Some(pass) || (pass == Pass::Fusion && thunk.fused_into.is_some())
}

/// The graph of a random program before the passes and after each, under a line that says which.
fn dumps(program: &Program, device: &Device, options: Options) -> Vec<String> {
    let dumps = Dumps::default();
    let device = device.with_options(dumps.record(options));
    program.initialize(&device, &random_programs::data()).unwrap();
    dumps.take()
}

/// What `Options::dump_passes` has shown.
#[derive(Default)]
pub struct Dumps(Arc<Mutex<Vec<String>>>);

impl Dumps {
    pub fn record(&self, options: Options) -> Options {
        let sink = self.0.clone();
        options.dump_passes(move |text| sink.lock().unwrap().push(text.to_owned()))
    }

    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

#[test]
fn random_programs_compute_the_same_with_and_without_each_pass() {
    const PROGRAMS: u64 = 150;
    let device = cpu();
    // The CPU takes no bundles. `gpu/passes.rs` runs these programs with them.
    let passes: Vec<_> = Pass::ALL.iter().copied().filter(|&pass| pass != Pass::Bundles).collect();
    let mut rewrites = vec![0; passes.len()];
    for seed in 0..PROGRAMS {
        let program = random_programs::program(seed);
        let plain = run(&program, &device, &[]);
        assert!(plain.thunks.iter().all(ThunkInfo::is_launched));
        let assert_agrees = |passes: &[Pass]| {
            let optimized = run(&program, &device, passes);
            assert!(optimized.agrees_with(&plain), "seed {seed} with {passes:?}");
            optimized.thunks
        };
        assert_agrees(Pass::ALL);
        let dumps = dumps(&program, &device, Options::default());
        let graphs: Vec<_> = dumps.iter().map(|dump| dump.split_once('\n').unwrap().1).collect();
        for (index, &pass) in passes.iter().enumerate() {
            rewrites[index] += u64::from(graphs[index] != graphs[index + 1]);
            assert_agrees(&[pass]);
            let others: Vec<_> = Pass::ALL.iter().copied().filter(|&it| it != pass).collect();
            assert!(!assert_agrees(&others).iter().any(|thunk| is_work_of(pass, thunk)));
        }
    }
    assert!(rewrites.iter().all(|&count| count > PROGRAMS / 5), "{rewrites:?}");
}

#[test]
fn a_pass_that_is_skipped_does_not_run() {
    for &pass in Pass::ALL {
        let dumps = dumps(&random_programs::program(0), &cpu(), Options::default().skip_pass(pass));
        assert!(!dumps.iter().any(|dump| dump.starts_with(&format!("after {pass}:"))), "{pass}");
    }
}

const WEIGHT: usize = 1 << 16;

/// `y = x * (1 + sum(2 * w))`, by way of several temporaries as large as `w`.
fn with_derived_weight(len: usize) -> Program {
    let p = ProgramBuilder::new();
    let doubled = p.constant("w", F32, [WEIGHT]) * 2.0;
    let scale = doubled.softmax().sum([0]) + doubled.sum([0]);
    p.output("y", p.input("x", F32, [len]) * scale);
    p.build().unwrap()
}

fn weight() -> Tensors {
    Tensors::from_iter([("w", Tensor::new([WEIGHT], &[0.25f32; WEIGHT]).unwrap())])
}

#[test]
fn only_the_result_of_folded_thunks_is_kept() {
    let device = cpu();
    let mut executable = with_derived_weight(2).initialize(&device, &weight()).unwrap();
    let launched = executable.thunks().iter().filter(|thunk| thunk.is_launched());
    assert_eq!(launched.count(), 1);
    assert!(executable.arena_bytes() < WEIGHT);
    assert_eq!(device.memory_stats().in_use as usize, executable.arena_bytes() + size_of::<f32>());
    assert_eq!(execute(&mut executable, &[1.0, -2.0]).unwrap(), [32769.0, -65538.0]);
}

#[test]
fn programs_of_one_store_share_a_derived_constant() {
    let (mock, device) = mock();
    let mut store = Store::owning(&device, weight());
    let mut initialize = |program: Program| {
        mock.take_calls();
        let executable = program.initialize_in(&mut store).unwrap();
        let uploads = mock.calls().iter().filter(|call| call.kind == CallKind::Copy).count();
        (executable, uploads)
    };
    let (first, first_uploads) = initialize(with_derived_weight(2));
    let in_use = device.memory_stats().in_use;
    let (second, second_uploads) = initialize(with_derived_weight(3));
    assert_eq!((first_uploads, second_uploads, device.memory_stats().in_use), (1, 0, in_use));

    drop((first, second));
    assert_eq!(initialize(with_derived_weight(4)).1, 1);
}

#[test]
fn constants_that_are_derived_in_different_ways_are_not_shared() {
    let data = ["v", "w"].into_iter().zip([[1f32, 2.0], [3.0, 4.0]]);
    let data = data.map(|(name, values)| (name, Tensor::new([2], &values).unwrap())).collect();
    let mut store = Store::owning(&cpu(), data);
    let mut kept = Vec::new();
    for (name, index, expr, expected) in [
        ("v", 0, "2 * x", 2.0),
        ("w", 0, "2 * x", 6.0),
        ("v", 1, "2 * x", 4.0),
        ("v", 0, "-x", -1.0),
    ] {
        let p = ProgramBuilder::new();
        let derived = p.constant(name, F32, [2]).slice(0, index..index + 1).map(expr).sum([0]);
        p.output("y", p.input("x", F32, [1]) * derived);
        let mut executable = p.build().unwrap().initialize_in(&mut store).unwrap();
        assert_eq!(execute(&mut executable, &[1.0]).unwrap(), [expected]);
        kept.push(executable);
    }
}

/// A device that refuses the first plan of `op`.
pub fn refusing_once(op: &'static str) -> (MockPlatform, Device) {
    let (mock, device) = mock();
    let is_first = AtomicBool::new(true);
    mock.on_call(move |call| {
        if call.kind == CallKind::Plan && call.subject == op && is_first.swap(false, SeqCst) {
            return Err(stream_executor_sdk::Error::Unsupported("not like this".into()));
        }
        Ok(())
    });
    (mock, device)
}

fn launched(executable: &Executable) -> Vec<bool> {
    executable.thunks().iter().map(ThunkInfo::is_launched).collect()
}

#[test]
fn a_refused_merged_map_and_a_refused_view_are_undone() {
    let p = ProgramBuilder::new();
    let x = p.input("x", F32, [4, 4]);
    p.output("merged", x.map("exp(x)").map("1 / x"));
    p.output("viewed", x.matmul(x.transpose().copy()).emit());
    let program = p.build().unwrap();
    for (op, expected) in [("map", [true, true, false, true]), ("gemm", [false, true, true, true])]
    {
        let (_mock, device) = refusing_once(op);
        let executable = program.initialize(&device, &Tensors::new()).unwrap();
        assert_eq!(launched(&executable), expected, "{op}");
    }
}

#[test]
fn no_pass_removes_a_custom_call_or_a_hosts_op() {
    let kind = Kind::new("logging");
    let p = ProgramBuilder::new();
    let w = p.constant("w", F32, [WEIGHT]);
    // Each repeats another, reads only a constant, and has a result that nothing reads.
    for _ in 0..2 {
        p.custom_call(&kind, "log").read("x", w).write("out", p.temp(F32, [1])).emit();
        p.host_op("log", &[("x", w)], &[("out", p.temp(F32, [1]))], |_| Ok(()));
    }
    let mock = MockPlatform::new().with_kinds([kind]);
    let device = Registry::with(&mock).unwrap().open("mock").unwrap();
    let executable = p.build().unwrap().initialize(&device, &weight()).unwrap();
    assert_eq!(launched(&executable), [true; 4]);
}

#[test]
fn a_program_that_only_fits_unfolded_runs_unfolded() {
    const LEN: usize = 1 << 16;
    let p = ProgramBuilder::new();
    let mut y = p.input("x", F32, [LEN]);
    let mut data = Tensors::new();
    for layer in 0..16 {
        let name = format!("w{layer}");
        y = (y * p.constant(&name, U8, [LEN]).cast(F32)).softmax();
        data.insert(&name, Tensor::new([LEN], &[1u8; LEN]).unwrap());
    }
    p.output("y", y);
    let program = p.build().unwrap();

    let (_mock, device) = mock();
    device.set_memory_limit(64 << 20).unwrap();
    let is_folded = || {
        let executable = program.initialize(&device, &data).unwrap();
        executable.thunks()[0].removed_by == Some(Pass::ConstantFolding)
    };
    assert!(is_folded());
    let _other_models = device.zeros(U8, 61 << 20).unwrap();
    let warnings = warnings(|| assert!(!is_folded()));
    assert!(warnings.contains("skipping the pass `constant-folding`"), "{warnings}");
}

#[test]
fn a_refused_fusion_is_undone_alone_and_no_plan_is_built_twice() {
    let p = ProgramBuilder::new();
    let x = p.input("x", F32, [4, 1, 4]);
    let refused = (x.conv(x).emit() + p.input("bias", F32, [4])).map("gelu(x)");
    p.output("y", refused.matmul(x.transpose()).emit().map("relu(x)"));
    let program = p.build().unwrap();

    let (mock, device) = refusing_once("conv");
    let warnings = warnings(|| {
        let executable = program.initialize(&device, &Tensors::new()).unwrap();
        let fused: Vec<_> = executable.thunks().iter().map(|thunk| thunk.fused_into).collect();
        assert_eq!(fused, [None, Some(2), None, Some(4), None]);
    });
    assert_eq!(mock.count(CallKind::Plan), 4);
    assert!(warnings.contains("thunk 2") && warnings.contains("not like this"), "{warnings}");
}

#[test]
fn the_graph_is_dumped_before_the_passes_and_after_each_that_runs() {
    let dumps = Dumps::default();
    let options = dumps.record(Options::default().skip_pass(Pass::CopyElimination));
    let p = ProgramBuilder::new();
    let x = p.input("x\u{1b}", F32, [2]);
    _ = x.softmax();
    p.output("y", x.map("exp(x)").map("1 / x"));
    p.build().unwrap().initialize(&cpu().with_options(options), &Tensors::new()).unwrap();

    let dumps = dumps.take();
    let outline = dumps.iter().map(|it| (it.lines().next().unwrap(), it.lines().count() - 1));
    assert_eq!(
        outline.collect::<Vec<_>>(),
        [
            ("before the passes:", 3),
            ("after dead-code:", 2),
            ("after common-subexpressions:", 2),
            ("after attention:", 2),
            ("after norms:", 2),
            ("after constant-folding:", 2),
            ("after scale-folding:", 2),
            ("after fusion:", 1),
            ("after activations:", 1),
            ("after product-merging:", 1),
            ("after epilogues:", 1),
        ]
    );
    assert!(dumps[7].contains("`1.0/exp(x0)`) from thunk 1, 2"), "{}", dumps[7]);
    assert!(!dumps.concat().contains('\u{1b}'));
}

#[test]
fn a_pass_is_found_by_its_name() {
    for &pass in Pass::ALL {
        assert_eq!(pass.name().parse::<Pass>().unwrap(), pass);
    }
    assert!(matches!("fuse".parse::<Pass>(), Err(Error::InvalidArgument { .. })));
}

#[test]
fn a_merged_map_with_the_longest_numbers_stays_within_the_limit_of_an_expression() {
    let long = "1.2345678901234567e-300";
    let expr = format!("select({long},select({long},{long},{long}),x)");
    let p = ProgramBuilder::new();
    p.output("y", (0..200).fold(p.input("x", F32, [1]), |x, _| x.map(&expr)));
    let mut executable = p.build().unwrap().initialize(&cpu(), &Tensors::new()).unwrap();
    assert!(executable.thunks().iter().filter(|thunk| thunk.is_launched()).count() < 20);
    assert_eq!(execute(&mut executable, &[3.0]).unwrap(), [3.0]);
}
