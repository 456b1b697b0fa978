//! The ways in which a model may be stored, and those in which it may not.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use stream_executor::{Result, Tensor, Tensors};
use stream_executor_onnx::{Dimension, Model};

use super::writer::*;
use super::{assert_error, only_x, parse, session, y_of};

/// A model that adds the two weights `w` to `x`.
fn adding(w: Message) -> Message {
    model(graph([port("x", FLOAT, "2")], [node("y = Add x w")], "y").holding(w))
}

#[track_caller]
fn assert_adds_3_and_4(model: Result<Model>) {
    assert_eq!(y_of(session(&model.unwrap()).run(&only_x(&[2], &[10.0, 20.0]))), [13.0, 24.0]);
}

/// Saves a model in `folder` whose weights are at `offset` in `location`, and opens it.
fn open_external(folder: &Path, location: &str, offset: &str) -> Result<Model> {
    let entry = |key, value| Message::default().bytes(1, key).bytes(2, value);
    let w = tensor("w", FLOAT, &[2]).int(14, 1);
    let w = w.bytes(13, entry("location", location)).bytes(13, entry("offset", offset));
    fs::write(folder.join("model.onnx"), adding(w)).unwrap();
    Model::open(folder.join("model.onnx"))
}

#[test]
fn data_may_be_raw_or_typed_and_in_pieces() {
    let folder = tempfile::tempdir().unwrap();
    let header = || tensor("w", FLOAT, &[2]);
    for w in [
        header().bytes(9, float_bytes(&[3.0, 4.0])),
        header().bytes(4, float_bytes(&[3.0, 4.0])),
        header().bytes(4, float_bytes(&[3.0])).bytes(4, float_bytes(&[4.0])),
    ] {
        let file = adding(w);
        fs::write(folder.path().join("model"), &file).unwrap();
        assert_adds_3_and_4(Model::open(folder.path().join("model")));
        assert_adds_3_and_4(Model::from_bytes(&file.0));
    }
}

#[test]
fn an_unknown_size_is_a_name_a_question_mark_or_negative() {
    let model = parse(graph([port("x", FLOAT, "batch ? -1 3")], [node("y = Neg x")], "y"));
    let named = Dimension::Named("batch".to_owned());
    let expected = vec![named, Dimension::Unknown, Dimension::Unknown, Dimension::Fixed(3)];
    assert_eq!(model.inputs()[0].shape, Some(expected));
    assert_eq!(y_of(session(&model).run(&only_x(&[2, 1, 1, 3], &[1.0; 6]))), [-1.0; 6]);
}

#[test]
fn a_file_that_is_cut_short_anywhere_is_an_invalid_program() {
    let graph = graph([port("x", FLOAT, "2")], [node("y = Add x w")], "y");
    let file = Message::default().bytes(7, graph.holding(floats("w", &[2], &[3.0, 4.0])));
    let file = file.bytes(8, opset("", 21)).0;
    assert_adds_3_and_4(Model::from_bytes(&file));
    for length in 0..file.len() {
        assert_error(Model::from_bytes(&file[..length]), "invalid-program", "");
    }
}

#[test]
fn a_tensor_has_to_have_the_data_of_its_shape() {
    for (shape, expected) in [(3, "needs 12 bytes"), (-2, "the shape [-2]"), (1 << 39, "not 8")] {
        let file = adding(floats("w", &[shape], &[3.0, 4.0]));
        assert_error(Model::from_bytes(&file.0), "invalid-program", expected);
    }
}

#[test]
fn external_data_is_read_from_the_models_folder_or_below() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    fs::create_dir(folder.join("below")).unwrap();
    fs::write(folder.join("below/weights"), float_bytes(&[0.0, 3.0, 4.0])).unwrap();
    for location in ["below/weights", "./below/weights", r"below\weights"] {
        assert_adds_3_and_4(open_external(folder, location, "4"));
    }
    assert_error(open_external(folder, "below/weights", "8"), "invalid-program", "get that file");
    assert_error(open_external(folder, "below/weights", "-4"), "invalid-program", "the offset");
    assert_error(open_external(folder, "below", "0"), "invalid-program", "no regular file");
    assert_error(open_external(folder, "absent", "0"), "io", "absent");

    let model = Model::from_bytes(&fs::read(folder.join("model.onnx")).unwrap()).unwrap();
    assert_error(session(&model).run(&only_x(&[2], &[0.0; 2])), "unsupported", "by its path");
}

#[test]
fn external_data_never_comes_from_outside_the_models_folder() {
    let root = tempfile::tempdir().unwrap();
    let (folder, outside) = (root.path().join("model"), root.path().join("model-outside"));
    fs::create_dir(&folder).unwrap();
    fs::write(&outside, float_bytes(&[3.0, 4.0])).unwrap();
    symlink(&outside, folder.join("link")).unwrap();
    symlink(root.path(), folder.join("up")).unwrap();
    let absolute = outside.to_str().unwrap();
    for location in [absolute, "../model-outside", r"..\model-outside", "link", "up/model-outside"]
    {
        let opened = open_external(&folder, location, "0");
        assert_error(opened, "invalid-program", "outside the model's folder");
    }
}

#[test]
fn a_download_cache_may_link_to_a_model_and_its_data() {
    let root = tempfile::tempdir().unwrap();
    let (blobs, snapshot) = (root.path().join("blobs"), root.path().join("snapshot"));
    fs::create_dir(&blobs).unwrap();
    fs::create_dir(&snapshot).unwrap();
    fs::write(blobs.join("2"), float_bytes(&[3.0, 4.0])).unwrap();
    symlink("../blobs/1", snapshot.join("model.onnx")).unwrap();
    symlink("../blobs/2", snapshot.join("weights")).unwrap();
    assert_adds_3_and_4(open_external(&snapshot, "weights", "0"));
}

#[test]
fn each_of_many_tensors_may_have_a_file_of_its_own() {
    const FILES: usize = 300;
    const LENGTH: usize = 512;
    let folder = tempfile::tempdir().unwrap();
    let names: Vec<_> = (0..FILES).map(|number| format!("w{number}")).collect();
    let mut graph = graph([], [node(&format!("y = Sum {}", names.join(" ")))], "y");
    for name in &names {
        fs::write(folder.path().join(name), float_bytes(&[1.0; LENGTH])).unwrap();
        let location = Message::default().bytes(1, "location").bytes(2, name);
        graph = graph.holding(tensor(name, FLOAT, &[LENGTH as i64]).bytes(13, location).int(14, 1));
    }
    let path = folder.path().join("model.onnx");
    fs::write(&path, model(graph)).unwrap();
    let model = Model::open(&path).unwrap();

    let targets = fs::read_dir("/proc/self/fd").unwrap().flat_map(|it| fs::read_link(it?.path()));
    assert!(targets.filter(|target| target.starts_with(folder.path())).count() < FILES);
    assert_eq!(y_of(session(&model).run(&Default::default())), [FILES as f32; LENGTH]);
}

#[test]
fn external_data_may_be_given_as_tensors() {
    let location = Message::default().bytes(1, "location").bytes(2, "here");
    let model = adding(tensor("w", FLOAT, &[2]).int(14, 1).bytes(13, location));
    let open = |name: &str, values: &[f32]| {
        let external = Tensors::from_iter([(name, Tensor::new([values.len()], values).unwrap())]);
        Model::from_parts(model.as_ref(), &external)
    };
    assert_adds_3_and_4(open("here", &[3.0, 4.0]));
    assert_eq!(open("here", &[3.0]).unwrap_err().code(), "invalid-data");
    assert_eq!(open("elsewhere", &[3.0, 4.0]).unwrap().unsupported().len(), 1);
}
