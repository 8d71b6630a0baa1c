//! NumPy's files as inputs and outputs.

use super::Folder;
use crate::language::support::numbers;
use crate::training::assert_refused;
use gradloom::DType::{F32, I32};
use gradloom::files::{read_npy, read_npz, write_npy, write_npz};
use gradloom::{Tensor, trace};
use std::fs;

/// Runs Python in `folder`, with NumPy as `np`.
fn numpy(folder: &Folder, code: &str) {
    let python = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/python");
    let mut command = std::process::Command::new(python);
    command.args(["-c", &format!("import numpy as np\n{code}")]).current_dir(folder.path(""));
    super::exits_with(0, &mut command);
}

#[test]
fn arrays_of_any_order_and_dtype_are_read_and_numpy_reads_the_results() {
    let folder = Folder::with_model();
    numpy(
        &folder,
        "x = np.arange(6).reshape(2, 3)
np.savez_compressed('all', fortran=np.asfortranarray(x), big=x.astype('>f4'), short=x.astype('u2'), half=x.astype('f2'))
np.save('x', [[1.0, 2.0]]); np.savez('named', x=[[1, 2]]); np.save('text', ['a'])",
    );
    let all = read_npz(folder.path("all.npz")).unwrap();
    assert_eq!(all.len(), 4);
    for (name, tensor) in all {
        assert_eq!(
            (tensor.shape(), numbers(&tensor)),
            (&[2, 3][..], vec![0., 1., 2., 3., 4., 5.]),
            "{name}"
        );
    }
    assert_refused(read_npy(folder.path("text.npy")), "its dtype <U1 is not supported");
    folder.succeeds("run model --input x.npy --output y.npy --backend cpu");
    folder
        .succeeds("grad model --input named.npz --output slopes.npz --wrt x,weight --backend cpu");
    numpy(
        &folder,
        "assert np.load('y.npy').tolist() == [[15, 31, 0]]
assert np.load('slopes.npz')['x'].tolist() == [[4, 6]]",
    );
}

#[test]
fn inputs_are_named_one_by_one_and_converted_only_if_no_value_changes() {
    let folder = Folder::with_model();
    let graph = trace(|t| t.output("y", t.input("a", F32, []) + t.input("b", I32, []).cast(F32)));
    graph.unwrap().save(folder.path("sum")).unwrap();
    let values = [
        ("two", Tensor::scalar(2i64)),
        ("tenth", Tensor::scalar(0.1f64)),
        ("high", Tensor::scalar(u32::MAX)),
    ];
    for (name, value) in &values {
        write_npy(folder.path(&format!("{name}.npy")), value).unwrap();
    }
    folder.succeeds("run sum --input a=two.npy --input b=two.npy --output out --backend cpu");
    assert_eq!(folder.read("out", "y"), [4.0]);
    fs::copy(folder.path("two.npy"), folder.path("misnamed")).unwrap();
    fs::copy(folder.path("in"), folder.path("misnamed.npz")).unwrap();
    fs::write(
        folder.path("cut.npy"),
        fs::read(folder.path("two.npy")).unwrap().split_last().unwrap().1,
    )
    .unwrap();
    let causes = [
        ("a=tenth.npy --input b=two.npy", "converting it from f64 would change 0.1"),
        ("a=two.npy --input b=high.npy", "input \"b\" must be i32"),
        ("two.npy", "write --input NAME=FILE.npy for each of [\"a\", \"b\"]"),
        ("a=two.npy --input a=two.npy", "is given twice"),
        ("misnamed", "it is not a safetensors file, but a NumPy .npy file"),
        ("misnamed.npz", "it is not an .npz file, but a safetensors file"),
        ("a=cut.npy", "it is not whole"),
    ];
    for (inputs, cause) in causes {
        folder.fails(&format!("run sum --input {inputs} --output out --backend cpu"), 1, cause);
    }
    folder.fails(
        "run sum --input a=two.npy --input b=high.npy --output high.npy",
        1,
        "this is the input",
    );
    folder.fails("grad model --input in --output y.npy --wrt x,weight", 1, "name an .npz file");
}

#[test]
fn an_archive_takes_no_name_twice() {
    let (folder, x) = (tempfile::tempdir().unwrap(), Tensor::scalar(1f32));
    let path = folder.path().join("twice.npz");
    let error = write_npz(&path, [("a", &x), ("a", &x)]).unwrap_err();
    assert!(error.to_string().contains("two tensors are called \"a\""), "{error}");
    assert!(!path.exists());
}
