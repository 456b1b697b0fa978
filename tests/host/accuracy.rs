//! Results that plain arithmetic in `f32` would get wrong.

use stream_executor::DType::F32;
use stream_executor::{Options, ProgramBuilder, Tensor, Tensors};
use stream_executor_examples::Harness;

use crate::accuracy_cases;
use crate::support::cpu;

#[test]
fn long_sums_are_as_accurate_as_numpys() {
    accuracy_cases::assert_long_sums_are_accurate(&cpu());
    accuracy_cases::assert_long_attention_follows_a_rising_peak(&cpu());
}

#[test]
fn without_winograds_method_an_infinite_pixel_reaches_only_its_windows() {
    const SIDE: usize = 40;
    const CHANNELS: usize = 64;
    let p = ProgramBuilder::new();
    let filters = p.constant("w", F32, [CHANNELS, 3, 3, CHANNELS]);
    p.output("y", p.input("x", F32, [1, SIDE, SIDE, CHANNELS]).conv(filters).pad(1).emit());
    let program = p.build().unwrap();
    let mut image = vec![1.0; SIDE * SIDE * CHANNELS];
    image[(17 * SIDE + 17) * CHANNELS] = f32::INFINITY;
    let data = Tensors::from_iter([
        ("x", Tensor::new([1, SIDE, SIDE, CHANNELS], &image).unwrap()),
        (
            "w",
            Tensor::new([CHANNELS, 3, 3, CHANNELS], &vec![0.5f32; 9 * CHANNELS * CHANNELS])
                .unwrap(),
        ),
    ]);
    let spoiled_pixels = |options| {
        let mut harness = Harness::new(&program, &cpu().with_options(options), &data).unwrap();
        harness.run().unwrap();
        let results = harness.outputs().unwrap().get("y").unwrap().to_vec::<f32>().unwrap();
        results.chunks(CHANNELS).filter(|pixel| !pixel[0].is_finite()).count()
    };
    assert!(spoiled_pixels(Options::default()) > 9);
    assert_eq!(spoiled_pixels(Options::default().winograd(false)), 9);
}
