use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use stream_executor::DType::{Bf16, C64, F16, F32, I8, I32, U8, U64};
use stream_executor::{Complex32, Complex64, DType, Error, Tensor, Tensors, f16};

use crate::support::warnings;

fn sample() -> Tensors {
    Tensors::from_iter([
        ("bytes", Tensor::new([3], &[1u8, 2, 3]).unwrap()),
        ("complex", Tensor::new([], &[Complex64::new(1.5, -2.0)]).unwrap()),
        ("empty", Tensor::new::<f32>([0, 4], &[]).unwrap()),
        ("real", Tensor::new([2], &[0.5f32, 3.0]).unwrap()),
        ("whole", Tensor::new([1], &[7i32]).unwrap()),
    ])
}

#[test]
fn a_saved_file_reads_back_and_floats_convert() {
    let file = tempfile::NamedTempFile::new().unwrap();
    sample().save(&file).unwrap();
    let read = Tensors::open(&file).unwrap();
    assert_eq!(read.get("complex").unwrap().shape(), [2]);
    assert_eq!(
        read.get_as("complex", C64, &[]).unwrap().to_vec::<Complex32>().unwrap(),
        [Complex32::new(1.5, -2.0)]
    );
    assert_eq!(
        read.get_as("real", F16, &[2]).unwrap().to_vec::<f16>().unwrap(),
        [0.5, 3.0].map(f16::from_f32)
    );
    assert_eq!(read.get("bytes").unwrap().to_vec::<u8>().unwrap(), [1, 2, 3]);
    for (name, dtype, shape) in [
        ("real", F32, &[1, 2][..]),
        ("real", I32, &[2]),
        ("whole", F32, &[1]),
        ("absent", F32, &[]),
    ] {
        assert!(matches!(read.get_as(name, dtype, shape), Err(Error::InvalidData { .. })));
    }
}

#[test]
fn a_type_that_no_buffer_has_is_an_error_only_when_it_is_asked_for() {
    let header = r#"{"mask":{"dtype":"F4","shape":[2],"data_offsets":[0,1]},"z":{"dtype":"C64","shape":[1],"data_offsets":[1,9]}}"#;
    let file = tempfile::NamedTempFile::new().unwrap();
    let parts = [
        &(header.len() as u64).to_le_bytes(),
        header.as_bytes(),
        &[1],
        &2f32.to_le_bytes(),
        &3f32.to_le_bytes(),
    ];
    fs::write(&file, parts.concat()).unwrap();
    let read = Tensors::open(&file).unwrap();
    assert_eq!(
        read.get_as("z", C64, &[1]).unwrap().to_vec::<Complex32>().unwrap(),
        [Complex32::new(2.0, 3.0)]
    );
    assert!(read.get("mask").unwrap_err().to_string().contains("F4"));
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    sample().save(&file).unwrap();
    let whole = fs::read(&file).unwrap();
    for length in 0..whole.len() {
        fs::write(&file, &whole[..length]).unwrap();
        assert!(matches!(Tensors::open(&file), Err(Error::InvalidData { .. })), "{length}");
    }
}

#[test]
fn saving_replaces_a_file_whole_or_not_at_all() {
    let folder = tempfile::tempdir().unwrap();
    let [source, target, link] = ["source", "target", "link"].map(|name| folder.path().join(name));
    sample().save(&source).unwrap();
    fs::write(&target, "earlier").unwrap();
    fs::set_permissions(&target, fs::Permissions::from_mode(0o640)).unwrap();
    symlink(&target, &link).unwrap();

    let vanishing = Tensors::open(&source).unwrap();
    fs::write(&source, "").unwrap();
    assert!(matches!(vanishing.save(&link), Err(Error::Io { path, .. }) if path == source));
    assert_eq!(
        (fs::read(&target).unwrap(), fs::read_dir(&folder).unwrap().count()),
        (b"earlier".to_vec(), 3)
    );

    sample().save(&link).unwrap();
    assert!(link.is_symlink() && Tensors::open(&target).unwrap().contains("real"));
    assert_eq!(target.metadata().unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn a_repeated_name_and_notes_that_are_not_text_are_let_through() {
    let entry = |dtype| format!(r#""x":{{"dtype":"{dtype}","shape":[1],"data_offsets":[0,4]}}"#);
    let header = format!(r#"{{"__metadata__":{{"step":7}},{},{}}}"#, entry("F32"), entry("I32"));
    let file = tempfile::NamedTempFile::new().unwrap();
    let length = (header.len() as u64).to_le_bytes();
    fs::write(&file, [&length, header.as_bytes(), &5i32.to_le_bytes()].concat()).unwrap();
    assert_eq!(Tensors::open(&file).unwrap().get("x").unwrap().to_vec::<i32>().unwrap(), [5]);
}

#[test]
fn every_type_is_saved_and_read_back() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for &dtype in DType::ALL {
        let bytes: Vec<u8> = (1..).take(3 * dtype.size()).collect();
        let tensor = Tensor::from_bytes(dtype, [3], bytes.clone()).unwrap();
        Tensors::from_iter([("x", tensor)]).save(&file).unwrap();
        let read = Tensors::open(&file).unwrap().get_as("x", dtype, &[3]).unwrap();
        assert_eq!(read.bytes().unwrap(), bytes, "{dtype}");
    }
}

#[test]
fn floats_convert_to_every_float_and_to_no_integer() {
    let reals = Tensor::new([2], &[1.5f64, -0.25]).unwrap();
    let complex = Tensor::new([1], &[Complex64::new(1.5, -0.25)]).unwrap();
    for &dtype in DType::ALL {
        let wide = if dtype.is_complex() { &complex } else { &reals };
        let converted = wide.convert(dtype);
        if dtype.is_integer() {
            assert!(matches!(converted, Err(Error::InvalidData { .. })), "{dtype}");
        } else {
            let back = converted.unwrap().convert(wide.dtype()).unwrap();
            assert_eq!(back.bytes().unwrap(), wide.bytes().unwrap(), "{dtype}");
        }
    }
}

/// The error for asking tensors of these `names` for `wanted`.
#[test]
fn integers_convert_where_they_fit() {
    let data = Tensors::from_iter([
        ("ids", Tensor::new([3], &[-128i64, 0, 127]).unwrap()),
        ("large", Tensor::new([2], &[5, 1i64 << 31]).unwrap()),
        ("mask", Tensor::from_bytes(DType::Bool, [3], vec![0, 1, 255]).unwrap()),
    ]);
    assert_eq!(data.get_as("ids", I8, &[3]).unwrap().to_vec::<i32>().unwrap(), [-128, 0, 127]);
    assert_eq!(data.get_as("mask", U8, &[3]).unwrap().to_vec::<u8>().unwrap(), [0, 1, 1]);
    assert_eq!(data.get_as("mask", F16, &[3]).unwrap().to_vec::<f32>().unwrap(), [0.0, 1.0, 1.0]);
    for (name, dtype, len, value) in
        [("large", I32, 2, "2147483648"), ("ids", U64, 3, "-128"), ("large", DType::Bool, 2, "5")]
    {
        let message = data.get_as(name, dtype, &[len]).unwrap_err().to_string();
        assert!(message.contains(&format!("`{name}` holds {value}")), "{message}");
    }
}

#[test]
fn a_finite_value_that_becomes_infinite_is_named() {
    let warned = |tensor: Tensor, dtype| {
        warnings(|| drop(Tensors::from_iter([("w", tensor)]).get_as("w", dtype, &[2]).unwrap()))
    };
    assert!(warned(Tensor::new([2], &[1.0f32, -1e9]).unwrap(), F16).contains("`w` holds -1e9"));
    assert!(warned(Tensor::new([2], &[1.0f64, 1e39]).unwrap(), Bf16).contains("`w` holds 1e39"));
    assert_eq!(warned(Tensor::new([2], &[65519.0f32, f32::INFINITY]).unwrap(), F16), "");
}

#[test]
fn floats_of_8_bits_are_read() {
    const INFINITY: f32 = f32::INFINITY;
    const NAN: f32 = f32::NAN;
    let bytes = [0x01, 0x3c, 0x7c, 0x7e, 0x7f, 0x80, 0xc0];
    let power = |exponent| 2f64.powi(exponent) as f32;
    for (name, expected) in [
        ("F8_E4M3", [power(-9), 1.5, 384.0, 448.0, NAN, -0.0, -2.0]),
        ("F8_E5M2", [power(-16), 1.0, INFINITY, NAN, NAN, -0.0, -2.0]),
        ("F8_E4M3FNUZ", [power(-10), 0.75, 192.0, 224.0, 240.0, NAN, -1.0]),
        ("F8_E5M2FNUZ", [power(-17), 0.5, 32768.0, 49152.0, 57344.0, NAN, -1.0]),
        ("F8_E8M0", [-126, -67, -3, -1, 0, 1, 65].map(power)),
    ] {
        let header = format!(r#"{{"w":{{"dtype":"{name}","shape":[7],"data_offsets":[0,7]}}}}"#);
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(
            &file,
            [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &bytes].concat(),
        )
        .unwrap();
        let data = Tensors::open(&file).unwrap();
        let found = data.get_as("w", F32, &[7]).unwrap().to_vec::<f32>().unwrap();
        assert_eq!(format!("{found:?}"), format!("{expected:?}"), "{name}");
        assert_eq!(
            data.get("w").unwrap().index(6).unwrap().to_vec::<f32>().unwrap(),
            expected[6..]
        );
    }
}

fn missing(wanted: &str, names: impl IntoIterator<Item = impl Into<String>>) -> String {
    let tensor = Tensor::new([], &[0u8]).unwrap();
    let tensors: Tensors = names.into_iter().map(|name| (name, tensor.clone())).collect();
    let error = tensors.get(wanted).unwrap_err();
    assert!(matches!(error, Error::InvalidData { .. }), "{error}");
    error.to_string()
}

#[test]
fn a_missing_tensors_error_gives_the_nearest_name() {
    let long = "model.diffusion_model.input_blocks.1.1.transformer_blocks.0.attn1.to_q.weight";
    let mut names: Vec<_> = (0..100).map(|layer| format!("bert.layer.{layer}.weight")).collect();
    names.extend(["W", "bias", "module.fc.weight", "head.weight", long].map(String::from));
    for (wanted, nearest) in [
        ("bert.layer.73.wieght", "bert.layer.73.weight"),
        ("layer.73.weight", "bert.layer.73.weight"),
        ("fc.weight", "module.fc.weight"),
        ("model.head.weight", "head.weight"),
        ("bais", "bias"),
        ("w", "W"),
        (&format!("{long}s"), long),
    ] {
        let message = missing(wanted, &names);
        assert!(message.ends_with(&format!("the nearest name is `{nearest}`")), "{message}");
    }
}

#[test]
fn a_missing_tensors_error_lists_the_names_when_none_is_near() {
    for wanted in ["x", "", "weight", "position_ids", "é"] {
        let message = missing(wanted, ["y", "input_ids", "encoder.layer.0.weight"]);
        assert!(message.ends_with("has [`y`, `input_ids`, `encoder.layer.0.weight`]"), "{message}");
    }
}
