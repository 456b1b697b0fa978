//! Optimized programs with their graphs, on the double and on this machine's GPU.

use stream_executor::DType::{F16, F32};
use stream_executor::{Device, Options, Pass, Tensors};

use crate::programs::Sketch;
use crate::random_programs::{program, run};
use crate::support::{assert_matches_cpu_within, compute, data, double, open, warnings};

fn assert_optimized_programs_match_the_cpu(device: &Device, count: u64) {
    let cpu = open("cpu").unwrap();
    let mut replayed = 0;
    for seed in 0..count {
        let optimized = run(&program(seed), device, Pass::ALL);
        assert!(optimized.agrees_with(&run(&program(seed), &cpu, &[])), "seed {seed}");
        replayed += optimized.thunks.iter().filter(|thunk| thunk.is_in_graph).count();
    }
    assert!(replayed > 0);
}

/// A block of a transformer, as an exporter writes it: with copies that transpose, and weights that
/// are scaled in the program. Its plans pack derived constants, and read views in place of copies.
fn assert_an_exported_block_matches_the_cpu(device: &Device) {
    let program = Sketch::program(|s| {
        let x = s.input(F16, &[32, 64]);
        let project = || x.matmul((s.constant(F16, &[64, 64]) * 0.5).transpose().copy()).emit();
        let heads = || project().reshape([1, 32, 2, 32]).copy();
        let mixed = heads().attention(heads(), heads()).emit().reshape([1, 32, 64]).copy();
        s.0.output("y", mixed.conv(s.constant(F16, &[16, 3, 64]) * 2.0).emit());
    });
    let optimized = device.with_options(Options::default());
    let executable = program.initialize(&optimized, &data(&program)).unwrap();
    assert_eq!(executable.thunks().iter().filter(|thunk| thunk.is_launched()).count(), 3);

    assert_matches_cpu_within(&program, &compute(&program, &optimized).unwrap(), 5e-3);
}

/// A large folded map runs in slices. With rows of an odd length, most of them start misaligned.
fn assert_a_weight_folded_in_slices_matches_the_cpu(device: &Device) {
    let [rows, columns] = [2051, 2053];
    let program = Sketch::program(|s| {
        let folded = s.constant(F32, &[rows, columns]) * s.constant(F32, &[columns]);
        s.0.output("y", s.input(F32, &[1, rows]).matmul(folded).emit());
    });
    let optimized = device.with_options(Options::default());
    assert_matches_cpu_within(&program, &compute(&program, &optimized).unwrap(), 1e-4);
}

/// A small cache is staged, so its thunks are in a graph. A large one is used where it lies.
fn assert_one_executable_serves_two_caches(device: &Device) {
    for (len, is_staged) in [(8, true), (1 << 19, false)] {
        let program = Sketch::program(|s| {
            let head = s.0.inout("cache", F32, [len]).slice(0, 0..4);
            head.assign(head.sum([0]).broadcast([4]).softmax().sum([0]) + head.max([0]));
        });
        let mut executable = program.initialize(device, &Tensors::new()).unwrap();
        assert_eq!(executable.thunks()[0].is_in_graph, is_staged);

        let stream = device.stream().unwrap();
        let mut caches = [10f32, 20.0].map(|first| device.upload(&vec![first; len]).unwrap());
        for turn in [0, 1, 0] {
            executable.execute(&stream, &[], &mut [("cache", &mut caches[turn])]).unwrap();
        }
        let found = caches.map(|cache| cache.to_vec::<f32>().unwrap()[3..5].to_vec());
        assert_eq!(found, [[12.0, 10.0], [21.0, 20.0]]);
    }
}

#[test]
fn optimized_random_programs_match_the_cpu() {
    double("gfx90a").run(|| {
        let device = open("rocm").unwrap();
        assert_eq!(warnings(|| assert_optimized_programs_match_the_cpu(&device, 8)), "");
    });
}

#[test]
fn a_weight_folded_in_slices_matches_the_cpu() {
    double("gfx90a")
        .run(|| assert_a_weight_folded_in_slices_matches_the_cpu(&open("rocm").unwrap()));
}

#[test]
fn an_exported_block_matches_the_cpu() {
    double("gfx90a").run(|| assert_an_exported_block_matches_the_cpu(&open("rocm").unwrap()));
}

#[test]
fn one_executable_serves_two_caches() {
    double("gfx90a").run(|| assert_one_executable_serves_two_caches(&open("rocm").unwrap()));
}

#[test]
#[ignore = "needs a GPU"]
fn passes_and_caches_work_on_this_machines_gpu() {
    let device = open("auto").unwrap();
    assert_eq!(warnings(|| assert_optimized_programs_match_the_cpu(&device, 60)), "");
    assert_an_exported_block_matches_the_cpu(&device);
    assert_a_weight_folded_in_slices_matches_the_cpu(&device);
    assert_one_executable_serves_two_caches(&device);
}
