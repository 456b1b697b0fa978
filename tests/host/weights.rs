//! How much memory loading takes, as the device counts it, and that weights survive going in parts.

use serde_json::{Value, json};
use stream_executor::DType::{self, Bool, F16, F32, I8, I32, U8};
use stream_executor::program::Role;
use stream_executor::{Device, Program, ProgramBuilder, Replicas, Tensor, Tensors};
use stream_executor_examples::Harness;

use crate::support::{cpu, cpus, warnings};

/// Small whole numbers, so that every sum is exact.
fn data(program: &Program) -> Tensors {
    let mut random = fastrand::Rng::with_seed(1);
    let mut data = Tensors::new();
    for spec in
        program.buffers().iter().filter(|it| matches!(it.role, Role::Input | Role::Constant))
    {
        let pattern: Vec<_> = (0..4099).map(|_| random.u8(0..2)).collect();
        let pattern = Tensor::from_bytes(Bool, [4099], pattern).unwrap();
        let pattern = pattern.convert(spec.dtype).unwrap().bytes().unwrap().into_owned();
        let size = spec.elements() * spec.dtype.size();
        let mut bytes = pattern.repeat(size.div_ceil(pattern.len()));
        bytes.truncate(size);
        data.insert(&spec.name, Tensor::from_bytes(spec.dtype, &*spec.shape, bytes).unwrap());
    }
    data
}

fn result(program: &Program, device: &Device) -> Vec<u8> {
    let mut harness = Harness::new(program, device, &data(program)).unwrap();
    harness.run().unwrap();
    harness.outputs().unwrap().get("y").unwrap().bytes().unwrap().into_owned()
}

/// `thunks` read the weights `w`, of about 32 MiB, and write `y`.
#[track_caller]
fn assert_loads_in_parts(buffers: Value, thunks: Value) {
    let with_role = |role: &str| {
        let mut buffers = buffers.clone();
        buffers["w"]["role"] = role.into();
        let program = json!({"version": 1, "buffers": buffers, "thunks": thunks});
        Program::from_json(program.to_string()).unwrap()
    };
    let program = with_role("constant");
    let device = cpu();
    let executable = program.initialize(&device, &data(&program)).unwrap();
    let stats = device.memory_stats();
    assert!(stats.peak as f64 <= 1.2 * stats.in_use as f64, "{stats:?}");
    drop(executable);
    assert!(result(&program, &device) == result(&with_role("input"), &device));
}

fn buffer(dtype: DType, shape: &[usize], role: &str) -> Value {
    json!({"dtype": dtype.name(), "shape": shape, "role": role})
}

#[test]
fn one_large_weight_is_never_held_twice() {
    let [k, n] = [2999, 3001];
    for strides in [[n, 1], [1, k]] {
        assert_loads_in_parts(
            json!({"x": buffer(F32, &[2, k], "input"), "w": buffer(F32, &[k, n], ""), "y": buffer(F32, &[2, n], "output")}),
            json!([{"op": "gemm", "a": "x", "b": {"buffer": "w", "strides": strides}, "activation": "relu", "out": "y"}]),
        );
    }
    assert_loads_in_parts(
        json!({"x": buffer(F16, &[1, 4, 4, 130], "input"), "w": buffer(F16, &[8100, 4, 4, 130], ""), "y": buffer(F16, &[1, 1, 1, 8100], "output")}),
        json!([{"op": "conv", "x": "x", "w": "w", "out": "y"}]),
    );
    assert_loads_in_parts(
        json!({"x": buffer(F32, &[1, 3, 3, 2050], "input"), "w": buffer(F32, &[2050, 2, 2, 1030], ""), "y": buffer(F32, &[1, 6, 6, 1030], "output")}),
        json!([{"op": "conv_grad_input", "dy": "x", "w": "w", "stride": [2, 2], "out": "y"}]),
    );
    let [k, n] = [17, 500_001];
    assert_loads_in_parts(
        json!({"x": buffer(F32, &[1, k], "input"), "w": buffer(F32, &[k, n], ""), "y": buffer(F32, &[1, n], "output")}),
        json!([{"op": "gemm", "a": "x", "b": "w", "out": "y"}]),
    );
    let [k, n] = [1024, 33_001];
    assert_loads_in_parts(
        json!({"x": buffer(F32, &[1, k], "input"), "w": buffer(U8, &[n, k], ""), "s": buffer(F32, &[n, 1], "constant"), "y": buffer(F32, &[1, n], "output")}),
        json!([{"op": "quantized_gemm", "a": "x", "b": "w", "scales": "s", "bits": 8, "block": k, "out": "y"}]),
    );
    for strides in [[n, 1], [1, k]] {
        assert_loads_in_parts(
            json!({"x": buffer(U8, &[1, k], "input"), "w": buffer(I8, &[k, n], ""), "y": buffer(I32, &[1, n], "output")}),
            json!([{"op": "integer_gemm", "a": "x", "b": {"buffer": "w", "strides": strides}, "out": "y"}]),
        );
    }
}

#[test]
fn a_large_weight_that_is_folded_is_never_held_twice() {
    let [k, n] = [2999, 3001];
    let buffers = |stored, dtype| {
        json!({
            "x": buffer(dtype, &[2, k], "input"),
            "w": buffer(stored, &[k, n], ""),
            "row": buffer(dtype, &[n], "constant"),
            "column": buffer(dtype, &[k, 1], "constant"),
            "folded": buffer(dtype, &[k, n], "temp"),
            "product": buffer(dtype, &[2, n], "temp"),
            "y": buffer(dtype, &[2, n], "output"),
        })
    };
    let scale = json!({"op": "map", "inputs": {"w": "w", "r": "row", "c": "column"}, "expr": "w * r + c", "out": "folded"});
    for stored in [F32, I8] {
        let product = json!({"op": "gemm", "a": "x", "b": "folded", "out": "y"});
        assert_loads_in_parts(buffers(stored, F32), json!([scale, product]));
    }
    // This result is read as it is, and not packed.
    let mut unpacked = buffers(F32, F32);
    unpacked["x"] = buffer(I32, &[2], "input");
    let rows = json!({"op": "gather", "table": "folded", "indices": "x", "out": "y"});
    assert_loads_in_parts(unpacked, json!([scale, rows]));
    // The scale moves into the weights.
    assert_loads_in_parts(
        buffers(F32, F32),
        json!([
            {"op": "gemm", "a": "x", "b": "w", "out": "product"},
            {"op": "map", "inputs": {"p": "product", "r": "row"}, "expr": "p * r", "out": "y"},
        ]),
    );
}

#[test]
fn a_stack_of_a_few_large_weights_is_folded_in_slices_too() {
    let [experts, k, n] = [3, 1501, 2003];
    assert_loads_in_parts(
        json!({
            "x": buffer(F32, &[experts, 1, k], "input"),
            "w": buffer(F32, &[experts, k, n], ""),
            "scale": buffer(F32, &[experts, 1, n], "constant"),
            "folded": buffer(F32, &[experts, k, n], "temp"),
            "y": buffer(F32, &[experts, 1, n], "output"),
        }),
        json!([
            {"op": "map", "inputs": {"w": "w", "s": "scale"}, "expr": "w * s", "out": "folded"},
            {"op": "gemm", "a": "x", "b": "folded", "out": "y"},
        ]),
    );
}

#[test]
fn weights_that_are_joined_are_loaded_one_by_one() {
    let [count, rows, n] = [32, 100, 2500];
    for is_packed in [true, false] {
        let mut buffers = json!({
            "x": if is_packed { buffer(F32, &[2, count * rows], "input") } else { buffer(I32, &[2], "input") },
            "joined": buffer(F32, &[count * rows, n], "temp"),
            "y": buffer(F32, &[2, n], "output"),
        });
        let mut thunks = Vec::new();
        for index in 0..count {
            let name = if index == 0 { "w".to_owned() } else { format!("w{index}") };
            buffers[&name] = buffer(F32, &[rows, n], "constant");
            let out = json!({"buffer": "joined", "shape": [rows, n], "offset": index * rows * n});
            thunks.push(json!({"op": "map", "inputs": {"w": name}, "expr": "w", "out": out}));
        }
        thunks.push(if is_packed {
            json!({"op": "gemm", "a": "x", "b": "joined", "out": "y"})
        } else {
            json!({"op": "gather", "table": "joined", "indices": "x", "out": "y"})
        });
        assert_loads_in_parts(buffers, thunks.into());
    }
}

#[test]
fn many_products_of_one_matrix_do_not_hold_their_weights_twice() {
    let [count, side] = [16, 1024];
    let p = ProgramBuilder::new();
    let x = p.input("x", F32, [1, side]);
    let products = (0..count)
        .map(|index| x.matmul(p.constant(&format!("w{index}"), F32, [side, side])).emit());
    p.output("y", products.collect::<Vec<_>>().into_iter().reduce(|a, b| a * b).unwrap());
    let program = p.build().unwrap();
    let device = cpu();
    let _executable = program.initialize(&device, &data(&program)).unwrap();
    let stats = device.memory_stats();
    assert!(stats.peak as f64 <= 1.2 * stats.in_use as f64, "{stats:?}");
}

#[test]
fn a_weight_that_overflows_in_many_parts_is_named_once() {
    let [k, n] = [2999, 3001];
    let p = ProgramBuilder::new();
    p.output("y", p.input("x", F16, [1, k]).matmul(p.constant("w", F16, [k, n])).emit());
    let program = p.build().unwrap();
    let data = Tensors::from_iter([("w", Tensor::new([k, n], &vec![1e6f32; k * n]).unwrap())]);
    let said = warnings(|| drop(program.initialize(&cpu(), &data).unwrap()));
    assert_eq!(said.matches("`w` holds 1e6").count(), 1, "{said}");
}

#[test]
fn large_folded_maps_give_what_they_would_at_each_execution() {
    let [k, n] = [2051, 2053];
    let folds: [fn(stream_executor::Value<'_>) -> stream_executor::Value<'_>; 4] = [
        |w| w.transpose().map("x + 1").transpose(),
        |w| w.map("x + index(0) - index(1)"),
        |w| w.map("x + 1") * w.sum([0]).map("min(x, 2)"),
        |w| {
            let updated = w.map("x + 1");
            updated.at(0, 7).assign(w.at(0, 9));
            updated
        },
    ];
    for (index, fold) in folds.into_iter().enumerate() {
        let results = [true, false].map(|is_constant| {
            let p = ProgramBuilder::new();
            let w =
                if is_constant { p.constant("w", F32, [k, n]) } else { p.input("w", F32, [k, n]) };
            p.output("y", p.input("x", F32, [1, k]).matmul(fold(w)).emit());
            result(&p.build().unwrap(), &cpu())
        });
        assert!(results[0] == results[1], "fold {index}");
    }
}

#[test]
fn slices_of_a_stacked_weight_are_loaded_one_by_one() {
    let [layers, side] = [16, 701];
    let layer = |index: usize| {
        let b = json!({"buffer": "w", "shape": [side, side], "offset": index * side * side});
        json!({"op": "gemm", "a": "x", "b": b, "out": {"buffer": "y", "shape": [1, side], "offset": index * side}})
    };
    assert_loads_in_parts(
        json!({"x": buffer(F32, &[1, side], "input"), "w": buffer(F32, &[layers, side, side], ""), "y": buffer(F32, &[layers, side], "output")}),
        (0..layers).map(layer).collect(),
    );
}

#[test]
fn replicas_on_the_cpu_share_their_constants_for_as_long_as_any_lives() {
    const SIDE: usize = 1024;
    let p = ProgramBuilder::new();
    p.output("y", p.input("x", F32, [1, SIDE]).matmul(p.constant("w", F32, [SIDE, SIDE])).emit());
    let program = p.build().unwrap();
    let data = data(&program);
    let devices = cpus(4);
    let mut replicas = program.initialize_replicas(&Replicas::new(devices.clone()), &data).unwrap();
    let held: Vec<_> = devices.iter().map(|device| device.memory_stats().in_use).collect();
    assert!(held.iter().sum::<u64>() < 2 * 4 * (SIDE * SIDE) as u64, "{held:?}");

    let borrower = (0..held.len()).min_by_key(|&rank| held[rank]).unwrap();
    let mut last = replicas.swap_remove(borrower);
    drop((replicas, devices));
    let device = last.device().clone();
    let x = device.upload_tensor(data.get("x").unwrap()).unwrap();
    let mut y = device.zeros(F32, SIDE).unwrap();
    last.execute(&device.stream().unwrap(), &[("x", &x)], &mut [("y", &mut y)]).unwrap();
    assert!(*y.to_tensor([SIDE]).unwrap().bytes().unwrap() == result(&program, &cpu()));
}
