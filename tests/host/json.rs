use stream_executor::{Error, Program};

const CONV: &str = include_str!("../formats/program-v1.json");

fn refusal(json: impl AsRef<[u8]>) -> String {
    let error = Program::from_json(json).unwrap_err();
    assert!(matches!(error, Error::InvalidProgram { .. }), "{error}");
    let message = error.to_string();
    assert!(message.len() < 400 && !message.contains('\n'), "{message}");
    message
}

#[test]
fn a_file_as_people_save_it_is_the_same_program() {
    let read = |bytes: &[u8]| Program::from_json(bytes).unwrap().to_json().unwrap();
    let utf16: Vec<u8> =
        format!("\u{feff}{CONV}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let version_last =
        CONV.replace("\"version\": 1,", "").trim_end().strip_suffix('}').unwrap().to_owned()
            + ", \"version\": 1}";
    for variant in [
        format!("\u{feff}{}", CONV.replace('\n', "\r\n")).into_bytes(),
        utf16,
        version_last.into_bytes(),
        CONV.replace("1]", "1.0]")
            .replace("128", "1.28e2")
            .replace("\"version\": 1", "\"version\": 1.0")
            .into_bytes(),
        CONV.replace(
            r#""op": "conv", "x": "x""#,
            r#""x": {"buffer": "x"}, "bias": null, "op": "conv""#,
        )
        .into_bytes(),
    ] {
        assert_ne!(variant, CONV.as_bytes());
        assert_eq!(read(&variant), read(CONV.as_bytes()));
    }
}

#[test]
fn both_byte_orders_of_utf16_are_read_and_bad_bytes_are_refused_with_their_line() {
    let units: Vec<u16> = format!("\u{feff}{CONV}").encode_utf16().collect();
    let big_endian: Vec<u8> = units.iter().flat_map(|unit| unit.to_be_bytes()).collect();
    Program::from_json(big_endian).unwrap();

    let third_line = CONV.match_indices('\n').nth(1).unwrap().0 + 1;
    let mut latin1 = CONV.as_bytes().to_vec();
    latin1.insert(third_line, 0xe9);
    assert!(refusal(latin1).contains("line 3 is not UTF-8"));

    let mut unpaired = units;
    unpaired.insert(third_line + 1, 0xd800);
    let message = refusal(unpaired.into_iter().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    assert!(message.contains("line 3 is not UTF-16LE"), "{message}");
}

#[test]
fn each_mistake_names_its_place_its_field_and_its_value() {
    let x = r#""x": "x""#;
    for (from, to, expected) in [
        (r#""version": 1"#, r#""version": 2, "new": 0"#, "`version` is 2"),
        (r#""version": 1"#, r#""version": 1, "extra": 0"#, "`extra` is not one of"),
        (r#""thunks""#, "thunks", "line 9"),
        ("[64, 3, 3]", "[64, 3, 1e999]", "line 5"),
        ("[64, 3, 3]", "[64, -3, 3]", "buffer `w`: `shape` is [64, -3, 3]"),
        ("[64, 3, 3]", "[1, 1, 1, 1, 1, 1, 1, 1, 1]", "9 axes"),
        ("[64, 3, 3]", "[4294967296, 4294967296]", "overflows"),
        ("[64, 3, 3]", "[64, 3, 4]", "thunk 0 (conv): `w` is f32[64, 3, 4]"),
        (r#""constant""#, r#""weight""#, "`role` is the text `weight`"),
        (r#""w": {"#, r#""x": {"#, "buffer `x`: its name is given twice"),
        (r#""role": "input""#, r#""role": "temp""#, "`x` reads `x`, which no earlier thunk wrote"),
        (r#""role": "input""#, r#""role": "input", "role": "input""#, "`role` is given twice"),
        (r#"64], "role": "temp""#, r#"64], "role": "input""#, "writes the input `t`"),
        (
            r#""buffers": {"#,
            r#""buffers": {"z": {"dtype": "u8", "shape": [], "role": "output"},"#,
            "buffer `z`: no thunk writes",
        ),
        (r#""conv""#, r#""deconv""#, "thunk 0 (deconv): `op` is `deconv`"),
        (x, r#""x": "ex\u001b""#, "`x` names `ex\\u{1b}`"),
        (
            x,
            r#""x": "x", "name": "stem", "strides": [1]"#,
            "(conv named `stem`): `strides` is not a field",
        ),
        (x, r#""x": {"buffer": "x", "offset": 1}"#, "reaches past the 12288 elements"),
        (x, r#""x": {"buffer": "x", "dtype": "i32"}"#, "holds f32, as i32"),
        (x, r#""x": {"buffer": "x", "stride": [1]}"#, "`x.stride` is not one of"),
        (x, r#""x": "x", "groups": true"#, "`groups` is true"),
        (x, r#""x": "x", "stride": [0]"#, "`stride` is [0]"),
        ("[[1, 1]]", "[1, 1]", "[before, after] pairs"),
        (
            "[[1, 1]]",
            "[[1, 2]]",
            "`out` is f32[32, 128, 64], but must have the shape [32, 129, 64]",
        ),
        (r#""relu""#, r#""swish""#, "`activation` is `swish`, but must be one of"),
        (
            r#""out": "t""#,
            r#""out": {"buffer": "t", "strides": [0, 64, 1]}"#,
            "names an element twice",
        ),
        (
            r#""out": "y""#,
            r#""out": {"buffer": "t", "shape": [32, 128, 64]}"#,
            "thunk 1 (map): `inputs.a` overlaps `out`",
        ),
        ("a * 2", "a * b", "thunk 1 (map): `expr` names `b`"),
    ] {
        assert!(CONV.contains(from), "{from}");
        let message = refusal(CONV.replacen(from, to, 1));
        assert!(message.contains(expected), "{to}: {message}");
    }
}

#[test]
fn what_is_past_a_limit_is_refused_in_few_words() {
    let inputs: String = (0..17).map(|i| format!(r#""i{i}": "t","#)).collect();
    for (json, expected) in [
        (" ".repeat(Program::MAX_FILE_BYTES + 1), "64 MiB"),
        (
            CONV.replace(
                r#""thunks": ["#,
                &format!(r#""thunks": [{}"#, "{},".repeat(Program::MAX_THUNKS)),
            ),
            "1000000",
        ),
        (CONV.replace("a * 2", &"a+".repeat(3000)), "4096"),
        (CONV.replace(r#""inputs": {"#, &format!(r#""inputs": {{{inputs}"#)), "limit is 16"),
        (CONV.replace("[64, 3, 3]", &format!("[{}1]", "1,".repeat(100_000))), "`shape`"),
        (
            CONV.replace("[64, 3, 3]", &format!("{}{}", "[".repeat(100_000), "]".repeat(100_000))),
            "`shape`",
        ),
        (CONV.replace(r#""relu""#, &format!("\"{}\"", "r".repeat(100_000))), "`activation`"),
    ] {
        let message = refusal(json);
        assert!(message.contains(expected), "{message}");
    }
}
