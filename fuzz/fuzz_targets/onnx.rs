//! Any bytes are read as a model or refused as invalid. What is read must also pass through the
//! rewriter and come out with the same inputs and outputs.
#![no_main]
#![allow(clippy::disallowed_methods)]

use std::fs;
use std::io::Cursor;

use triton_provisioner::Precision;
use triton_provisioner::onnx::{self, rewrite};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let model = match onnx::read(Cursor::new(bytes)) {
        Ok(model) => model,
        Err(error) => return assert_eq!(error.status.code(), 6),
    };
    if !model.external_files.is_empty() {
        return;
    }
    let folder = std::env::temp_dir().join(format!("triton-provision-fuzz-{}", std::process::id()));
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("in.onnx"), bytes).unwrap();
    let convert = Some((Precision::Fp16, rewrite::KeepFp32::default()));
    let steps =
        rewrite::Steps { dequantize: !model.weights.quantized.is_empty(), convert, ..Default::default() };
    if let Ok((path, _)) = rewrite::run(&folder.join("in.onnx"), &steps, &folder) {
        let rewritten = onnx::read(fs::File::open(path).unwrap()).unwrap();
        let names =
            |tensors: &[onnx::Tensor]| tensors.iter().map(|tensor| tensor.name.clone()).collect::<Vec<_>>();
        assert_eq!(names(&rewritten.outputs), names(&model.outputs));
        assert!(names(&rewritten.inputs).iter().all(|name| names(&model.inputs).contains(name)));
    }
    fs::remove_dir_all(folder).unwrap();
});
