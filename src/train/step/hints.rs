//! Cures for the panics that mixed precision and sharded weights cause in a user's closure.

use burn::tensor::DType;

use crate::error::Error;

/// If `error` reports that the user's closure panicked over mismatched dtypes or gradient checkpointing, in this
/// process or another, appends advice on how to fix that.
pub(crate) fn explain(mut error: Error, compute_dtype: Option<DType>) -> Error {
    let message = match &mut error {
        Error::Replica { message, .. } => message,
        Error::Group { message, .. } if message.starts_with("replica") => message,
        _ => return error,
    };
    if message.contains("checkpointing strategy mismatch") {
        *message += " (a model with sharded weights always has gradient checkpointing; take the device for a new tensor \
            from the batch, pass a captured tensor in `Shared`, and a second model in validation mode)";
    } else if let Some(dtype) = compute_dtype
        && message.to_ascii_lowercase().contains("type")
    {
        *message += &format!(
            " (the weights are in {dtype:?}, and your data keeps its type; pass each float that meets a \
             weight through `autocast(x)`; run `RotaryEncoding`, `PositionalEncoding`, `Lstm`, `Gru` and \
             `Rnn` in f32, as in `autocast(layer.forward(x.cast(DType::F32)))`)"
        );
    }
    error
}
