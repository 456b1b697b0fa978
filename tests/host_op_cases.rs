//! What a host op does on every platform.

use stream_executor::DType::{F32, I32};
use stream_executor::{Descriptor, Device, Error, Layout, Program, ProgramBuilder, Tensors};

/// The failure that made a stream fail.
pub fn cause(error: Error) -> Error {
    match error {
        Error::StreamFailed { cause, .. } => (*cause).clone(),
        other => other,
    }
}

/// Two streams take turns, the host waits only at the end, and the op is dropped before that.
pub fn assert_runs_in_stream_order(device: &Device) {
    const LEN: usize = 1000;
    let operands = Descriptor::new("add-count")
        .read("x", Layout::dense(I32, [LEN]))
        .write("y", Layout::dense(I32, [LEN]));
    let mut count = 0;
    let op = device.host_op(&operands, move |operands| {
        count += 1;
        for (y, x) in operands.write::<i32>("y")?.iter_mut().zip(operands.read::<i32>("x")?) {
            *y = x + count;
        }
        Ok(())
    });
    let op = op.unwrap();
    let streams = [(); 2].map(|()| device.stream().unwrap());
    let mut x = device.upload(&Vec::from_iter(0..LEN as i32)).unwrap();
    for stream in streams.iter().cycle().take(20) {
        let mut y = stream.allocate(I32, LEN).unwrap();
        stream.launch_host_op(&op, &[("x", &x)], &mut [("y", &mut y)]).unwrap();
        stream.copy(&mut x, &y).unwrap();
    }
    drop(op);
    assert_eq!(x.to_vec::<i32>().unwrap(), Vec::from_iter(210..210 + LEN as i32));
}

pub fn assert_fails_its_stream(device: &Device) {
    let operands = Descriptor::new("mine").write("y", Layout::dense(I32, [1]));
    let fails = device.host_op(&operands, |_| Err(Error::host("no answer"))).unwrap();
    let panics = device.host_op(&operands, |_| panic!("a bug")).unwrap();
    let failures = [fails, panics].map(|op| {
        let [stream, reader] = [(); 2].map(|()| device.stream().unwrap());
        let [mut y, mut copy] = [(); 2].map(|()| device.zeros(I32, 1).unwrap());
        stream.launch_host_op(&op, &[], &mut [("y", &mut y)]).unwrap();
        let copied = reader.copy(&mut copy, &y).and_then(|()| copy.to_vec::<i32>());
        assert_eq!(copied.unwrap_err().code(), "host");
        assert_eq!(y.to_vec::<i32>().unwrap_err().code(), "host");
        cause(stream.synchronize().unwrap_err())
    });
    let [failed, panicked] = &failures;
    assert!(
        matches!(failed, Error::HostOpFailed { op, cause, .. } if op == "mine" && cause.to_string() == "no answer"),
        "{failed}"
    );
    assert!(matches!(panicked, Error::HostOpPanicked { message, .. } if message == "a bug"));
    assert!(!failed.is_device_lost());
    assert_eq!(device.upload(&[7]).unwrap().to_vec::<i32>().unwrap(), [7]);
}

/// From `x` of 4 `f32` to `y`: the device doubles them, the host sorts them, and the device adds 1.
pub fn sorting() -> Program {
    let p = ProgramBuilder::new();
    let doubled = p.input("x", F32, [4]) * 2.0;
    let sorted = p.temp(F32, [4]);
    p.host_op("sort", &[("x", doubled)], &[("y", sorted)], |operands| {
        let y = operands.write::<f32>("y")?;
        y.copy_from_slice(operands.read("x")?);
        y.sort_by(f32::total_cmp);
        Ok(())
    });
    p.output("y", sorted + 1.0);
    p.build().unwrap()
}

pub fn assert_runs_in_a_program(device: &Device) {
    let mut executable = sorting().initialize(device, &Tensors::new()).unwrap();
    let stream = device.stream().unwrap();
    let x = device.upload(&[3.0f32, -1.0, 2.0, 0.0]).unwrap();
    let [mut once, mut twice] = [(); 2].map(|()| stream.allocate(F32, 4).unwrap());
    executable.execute(&stream, &[("x", &x)], &mut [("y", &mut once)]).unwrap();
    executable.execute(&stream, &[("x", &once)], &mut [("y", &mut twice)]).unwrap();
    assert_eq!(twice.to_vec::<f32>().unwrap(), [-1.0, 3.0, 11.0, 15.0]);
}
