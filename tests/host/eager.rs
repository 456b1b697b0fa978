use stream_executor::DType::{F32, F64};
use stream_executor::{Descriptor, Error, Kind, Layout, Registry};
use stream_executor_mock::Fault;
use stream_executor_mock::mocks::{MockFactory, MockLibrary, MockPlan, OnePlugin};

use crate::support::{allocations, cpu, warnings};

/// `[1 2; 3 4]` times the transpose of its other buffer.
fn gemm() -> Descriptor {
    Descriptor::new("gemm")
        .read("a", Layout::dense(F32, [2, 2]))
        .read("b", Layout::strided(F32, [2, 2], [1, 2]))
        .write("out", Layout::dense(F32, [2, 2]))
}

#[test]
fn a_plan_computes_and_its_launch_allocates_nothing() {
    let device = cpu();
    let (stream, plan) = (device.stream().unwrap(), device.blas().unwrap().plan(&gemm()).unwrap());
    let [a, b, mut out] =
        [[1.0f32, 2.0, 3.0, 4.0]; 3].map(|values| device.upload(&values).unwrap());
    assert_eq!(
        allocations(|| stream
            .launch(&plan, &[("b", &b), ("a", &a)], &mut [("out", &mut out)])
            .unwrap()),
        0
    );
    drop(plan);
    assert_eq!(out.to_vec::<f32>().unwrap(), [5.0, 11.0, 11.0, 25.0]);
}

#[test]
fn a_plan_keeps_its_own_copy_of_a_constant() {
    let device = cpu();
    for (constant, other) in [("a", "b"), ("b", "a")] {
        let [mut fixed, given, mut out] =
            [[1.0f32, 2.0, 3.0, 4.0]; 3].map(|values| device.upload(&values).unwrap());
        let plan =
            device.blas().unwrap().plan_with_constants(&gemm(), &[(constant, &fixed)]).unwrap();
        fixed.write(&[0.0f32; 4]).unwrap();
        device
            .stream()
            .unwrap()
            .launch(&plan, &[(other, &given)], &mut [("out", &mut out)])
            .unwrap();
        assert_eq!(out.to_vec::<f32>().unwrap(), [5.0, 11.0, 11.0, 25.0]);
    }
}

#[test]
fn a_launch_with_the_wrong_buffers_is_refused() {
    let device = cpu();
    let (stream, plan) = (device.stream().unwrap(), device.blas().unwrap().plan(&gemm()).unwrap());
    let [good, short, wide] =
        [(F32, 4), (F32, 3), (F64, 4)].map(|(dtype, len)| device.zeros(dtype, len).unwrap());
    let mut out = device.zeros(F32, 4).unwrap();
    for reads in [
        &[("a", &good)][..],
        &[("a", &good), ("b", &short)],
        &[("a", &good), ("b", &wide)],
        &[("a", &good), ("a", &good)],
        &[("a", &good), ("b", &good), ("c", &good)],
    ] {
        assert!(matches!(
            stream.launch(&plan, reads, &mut [("out", &mut out)]),
            Err(Error::InvalidArgument { .. })
        ));
    }
    let read_as_written =
        stream.launch(&plan, &[("a", &good), ("b", &good), ("out", &good)], &mut []);
    assert!(matches!(read_as_written, Err(Error::InvalidArgument { .. })));
}

#[test]
fn a_descriptor_cannot_lie_to_a_plugin() {
    let blas = cpu().blas().unwrap();
    let changed = |change: fn(&mut Descriptor)| {
        let mut descriptor = gemm();
        change(&mut descriptor);
        blas.plan(&descriptor)
    };
    for change in [
        (|d| d.operands[2].access = stream_executor::Access::Read) as fn(&mut Descriptor),
        |d| d.operands[2].layout.strides = vec![0, 1],
        |d| d.operands[0].layout.strides = vec![usize::MAX, 1],
        |d| d.operands[0].layout.strides.clear(),
        |d| d.operands[0].same_as = Some(2),
        |d| d.operands[1].same_as = Some(9),
        |d| d.op = "source_kernel".into(),
    ] {
        assert!(matches!(changed(change), Err(Error::InvalidDescriptor { .. })));
    }
    assert!(matches!(changed(|d| d.op = "trsm".into()), Err(Error::Unsupported { .. })));
}

/// A CPU device whose BLAS is `library`.
fn with_blas(library: MockLibrary) -> stream_executor::Device {
    let (mut registry, mut factory) = (Registry::discover().unwrap(), MockFactory::new());
    factory.expect_open().return_once(|_| Ok(Box::new(library)));
    registry
        .register(&OnePlugin::new(|to| to.factory("cpu", &Kind::BLAS, "test", factory)))
        .unwrap();
    registry.open("cpu").unwrap().with_provider(&Kind::BLAS, "test").unwrap()
}

#[test]
fn a_view_that_the_library_cannot_take_is_staged() {
    let mut library = MockLibrary::new();
    library.expect_algorithms().returning(|_| Ok(vec!["copy-b".into()]));
    library.expect_plan().returning(|descriptor, _| {
        descriptor.operands.iter().try_for_each(|operand| operand.require(operand.is_dense()))?;
        let mut plan = MockPlan::plain();
        plan.expect_execute().once().returning(|_, arguments| {
            // SAFETY: both are four dense `f32`.
            unsafe { arguments[2].copy_from(arguments[1], 16) };
            Ok(())
        });
        Ok(Box::new(plan))
    });
    let (device, mut descriptor) = (with_blas(library), gemm());
    descriptor.operands[2].layout = Layout::strided(F32, [2, 2], [3, 1]).at(1);
    let (b, mut out) =
        (device.upload(&[1.0f32, 2.0, 3.0, 4.0]).unwrap(), device.upload(&[9.0f32; 6]).unwrap());
    let plan = device.blas().unwrap().plan(&descriptor).unwrap();
    device
        .stream()
        .unwrap()
        .launch(&plan, &[("a", &b), ("b", &b)], &mut [("out", &mut out)])
        .unwrap();
    assert_eq!(out.to_vec::<f32>().unwrap(), [9.0, 1.0, 3.0, 9.0, 2.0, 4.0]);
}

#[test]
fn an_algorithm_that_fails_its_warm_up_gives_way_to_the_next_with_a_warning() {
    let mut library = MockLibrary::new();
    library
        .expect_algorithms()
        .returning(|_| Ok(["absent", "crashes", "works"].map(Into::into).to_vec()));
    library.expect_plan().returning(|_, algorithm| {
        let outcome = match algorithm {
            "absent" => return Err(Fault::Unsupported("not for this shape".into())),
            "crashes" => Err(Fault::Failed("its kernel is missing".into())),
            _ => Ok(()),
        };
        let mut plan = MockPlan::new();
        plan.expect_workspace_bytes().return_const(0usize);
        plan.expect_packings().return_const(Vec::new());
        plan.expect_needs_warm_up().return_const(true);
        plan.expect_execute().once().return_const(outcome);
        Ok(Box::new(plan))
    });
    let blas = with_blas(library).blas().unwrap();
    let log = warnings(|| assert_eq!(blas.plan(&gemm()).unwrap().algorithm(), "works"));
    assert!(log.contains("its kernel is missing") && !log.contains("not for this shape"), "{log}");
}

#[test]
fn a_plan_that_panics_fails_its_stream() {
    let mut library = MockLibrary::new();
    library.expect_algorithms().returning(|_| Ok(vec!["buggy".into()]));
    library.expect_plan().returning(|_, _| {
        let mut plan = MockPlan::plain();
        plan.expect_execute().returning(|_, _| panic!("a bug"));
        Ok(Box::new(plan))
    });
    let device = with_blas(library);
    let (stream, plan) = (device.stream().unwrap(), device.blas().unwrap().plan(&gemm()).unwrap());
    let [a, mut out] = [(); 2].map(|()| device.zeros(F32, 4).unwrap());
    stream.launch(&plan, &[("a", &a), ("b", &a)], &mut [("out", &mut out)]).unwrap();
    assert!(
        matches!(stream.synchronize(), Err(Error::PluginPanicked { message, .. }) if message == "a bug")
    );
    assert!(out.to_vec::<f32>().is_err());
}
