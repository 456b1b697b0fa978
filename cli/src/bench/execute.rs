//! One execution whose output owes nothing to an earlier one.

use stream_executor::program::Role;
use stream_executor::{Error, Executable, Program, Result, Tensor, Tensors};

use super::workload::OUTPUT;

/// The output for `inputs`. Any element that the execution does not write is NaN.
pub fn execute_once(
    program: &Program,
    executable: &mut Executable,
    inputs: &Tensors,
) -> Result<Vec<f32>> {
    let device = executable.device().clone();
    let mut uploaded = Vec::new();
    for spec in program.buffers().iter().filter(|spec| spec.role == Role::Input) {
        let tensor = inputs.get_as(&spec.name, spec.dtype, &spec.shape)?;
        uploaded.push((spec.name.as_str(), device.upload_tensor(&tensor)?));
    }
    let reads: Vec<_> = uploaded.iter().map(|(name, buffer)| (*name, buffer)).collect();

    let spec = program.buffers().iter().find(|spec| spec.name == OUTPUT);
    let spec = spec.ok_or_else(|| Error::argument(OUTPUT, "is no buffer of the case"))?;
    // With every bit set, a float of any width is NaN.
    let all_bits = vec![u8::MAX; spec.elements() * spec.dtype.size()];
    let cleared = Tensor::from_bytes(spec.dtype, spec.shape.clone(), all_bits)?;
    let mut output = device.upload_tensor(&cleared)?;

    let stream = device.stream()?;
    executable.execute(&stream, &reads, &mut [(OUTPUT, &mut output)])?;
    stream.synchronize()?;
    output.to_tensor(&*spec.shape)?.to_vec()
}
