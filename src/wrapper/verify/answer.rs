//! The recorded results of one run of a model, and the comparison of two runs.

use std::collections::HashMap;

use burn::module::Module;
use burn::optim::GradientsParams;
use burn::tensor::{DType, Tensor, TensorData};

use crate::device::transport::Transport;
use crate::engine::batch::{Gather, Meaning, OutputLeaf, Shard, leaves};
use crate::error::Error;
use crate::params::{Layout, Role, places, read_state, take_gradients};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Quantity {
    Output(Meaning),
    Loss,
    Gradient,
    State,
}

struct Value {
    name: String,
    quantity: Quantity,
    data: TensorData,
    /// The largest change of `data`, as a norm, that rounding alone has been seen to cause.
    noise: f64,
}

/// The results of one run: the outputs, the loss, the gradients and the running state, in that order.
pub(super) struct Answer {
    values: Vec<Value>,
    /// The machine epsilon of the least precise float type in the model or the outputs.
    resolution: f64,
}

pub(super) struct Difference {
    pub(super) name: String,
    pub(super) quantity: Quantity,
    pub(super) is_in_shape: bool,
    pub(super) text: String,
}

/// Returns the machine epsilon of `dtype`, or 0 for an int or a bool, which is never rounded.
pub(super) fn resolution(dtype: DType) -> f64 {
    dtype.finfo().map_or(0.0, |info| info.epsilon)
}

fn norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}

/// The norm of the finite values.
fn size(data: &TensorData) -> f64 {
    norm(data.iter::<f64>().filter(|value| value.is_finite()))
}

/// Returns the L2 norm of `a - b`. An infinity or a NaN matches only itself, and otherwise makes the norm infinite.
fn gap(a: &TensorData, b: &TensorData) -> f64 {
    norm(
        a.iter::<f64>()
            .zip(b.iter::<f64>())
            .map(|(a, b)| match a - b {
                _ if a == b || (a.is_nan() && b.is_nan()) => 0.0,
                gap if gap.is_nan() => f64::INFINITY,
                gap => gap,
            }),
    )
}

impl Value {
    fn new(name: String, quantity: Quantity, data: TensorData) -> Self {
        Self {
            name,
            quantity,
            data,
            noise: 0.0,
        }
    }

    /// Returns the name up to its last dot, which is the same for all gradients of one layer.
    fn layer(&self) -> &str {
        self.name.rsplit_once('.').map_or("", |(layer, _)| layer)
    }
}

impl Answer {
    /// Records the output of a run, and the running state that the run left in `net`.
    pub(super) fn new<M: Module, O: Gather>(
        net: &M,
        output: Shard<O>,
        transport: &Transport,
    ) -> Result<Self, Error> {
        let output_value =
            |leaf: OutputLeaf| Value::new(leaf.path, Quantity::Output(leaf.meaning), leaf.data);
        let mut values: Vec<_> = leaves(output, transport)?
            .into_iter()
            .map(output_value)
            .collect();
        let (layout, places) = (Layout::of(net), places(net));
        for (index, state) in read_state(net, &layout) {
            let data = transport.read(state.into_flat())?;
            values.push(Value::new(
                format!("state of {}", places[index].path),
                Quantity::State,
                data,
            ));
        }
        let types = layout.entries.iter().map(|entry| entry.dtype);
        let types = types.chain(values.iter().map(|value| value.data.dtype()));
        let resolution = types.map(resolution).fold(0.0, f64::max);
        Ok(Self { values, resolution })
    }

    pub(super) fn with_loss<M: Module>(
        mut self,
        loss: Tensor<1>,
        grads: GradientsParams,
        net: &M,
        transport: &Transport,
    ) -> Result<Self, Error> {
        let mut values = vec![Value::new(
            "loss".to_owned(),
            Quantity::Loss,
            transport.read(loss)?,
        )];
        let found = take_gradients(net, grads).into_iter().zip(places(net));
        for ((grad, place), entry) in found.zip(Layout::of(net).entries) {
            let data = match grad {
                Some(grad) => transport.read(grad)?,
                None if entry.role == Role::Trainable => TensorData::zeros::<f32, _>([entry.len]),
                None => continue,
            };
            values.push(Value::new(
                format!("gradient of {}", place.path),
                Quantity::Gradient,
                data,
            ));
        }
        let outputs = self
            .values
            .partition_point(|value| value.quantity != Quantity::State);
        self.values.splice(outputs..outputs, values);
        Ok(self)
    }

    fn by_name(&self) -> HashMap<&str, &Value> {
        self.values
            .iter()
            .map(|value| (value.name.as_str(), value))
            .collect()
    }

    /// Widens the tolerance of comparisons with this answer to cover rounding in `dtype`.
    pub(super) fn coarsen(&mut self, dtype: DType) {
        self.resolution = self.resolution.max(resolution(dtype));
    }

    /// Describes the first `Mean` in the output that differs from its finite counterpart in `oracle`. If any mean has
    /// "loss" in its name, only the means so named are compared.
    #[cfg(feature = "train")]
    pub(super) fn loss_difference(&self, oracle: &Self) -> Option<String> {
        let means = || {
            oracle
                .values
                .iter()
                .filter(|value| value.quantity == Quantity::Output(Meaning::Mean))
        };
        let has_loss = means().any(|value| value.name.contains("loss"));
        let (ours, tolerance) = (self.by_name(), (8.0 * oracle.resolution).max(1e-4));
        means()
            .filter(|value| !has_loss || value.name.contains("loss"))
            .find_map(|value| {
                let Value { name, data, .. } = value;
                let [split, whole] = [&ours.get(name.as_str())?.data, data]
                    .map(|data| data.iter::<f64>().sum::<f64>());
                // The absolute 1e-6 covers a loss that would be zero without rounding.
                let allowed = (tolerance * size(data) + 1e-6).max(4.0 * value.noise);
                let is_near = (split - whole).abs() <= allowed;
                (whole.is_finite() && !is_near).then(|| {
                    format!("`{name}` is {whole} for the whole batch, but {split} from its shards")
                })
            })
    }

    /// Raises each value's `noise` to its distance from `other`, an answer that differs only through rounding.
    pub(super) fn allow_for(&mut self, other: &Self) {
        let others = other.by_name();
        for value in &mut self.values {
            let gap = others
                .get(value.name.as_str())
                .map_or(0.0, |other| gap(&value.data, &other.data));
            value.noise = value.noise.max(if gap.is_finite() { gap } else { 0.0 });
        }
    }

    /// Returns, in order, the values that differ from `oracle` by more than rounding explains.
    pub(super) fn differences<'a>(
        &'a self,
        oracle: &'a Self,
    ) -> impl Iterator<Item = Difference> + 'a {
        // Sums in another order lose a few bits, and a GPU's f32 products may keep only ten.
        let tolerance = match oracle.resolution {
            fine if fine <= f64::EPSILON => 1e-9,
            coarse => (8.0 * coarse).max(1e-3),
        };
        // A gradient that is zero in theory is all rounding noise, so it is judged against its whole layer's norm.
        let mut layers = HashMap::new();
        for value in oracle
            .values
            .iter()
            .filter(|value| value.quantity == Quantity::Gradient)
        {
            let norm: &mut f64 = layers.entry(value.layer()).or_default();
            *norm = norm.hypot(size(&value.data));
        }
        let floor = (100.0 * oracle.resolution).min(tolerance / 4.0);

        let (ours, theirs) = (self.by_name(), oracle.by_name());
        let extra = self
            .values
            .iter()
            .filter(move |value| !theirs.contains_key(value.name.as_str()));
        let extra = extra.map(|value| (value, true, "one device has no such value".to_owned()));
        let compared = oracle.values.iter().filter_map(move |expected| {
            let Some(actual) = ours.get(expected.name.as_str()) else {
                return Some((expected, true, "the replicas give no such value".to_owned()));
            };
            let [found, wanted] = [actual, expected].map(|value| value.data.shape().as_slice());
            if found != wanted {
                return Some((
                    expected,
                    true,
                    format!("its shape is {found:?}, and not {wanted:?}"),
                ));
            }
            let (gap, size) = (gap(&actual.data, &expected.data), size(&expected.data));
            let layer = layers
                .get(expected.layer())
                .filter(|_| expected.quantity == Quantity::Gradient);
            let is_noise = layer.is_some_and(|layer| size.max(gap) <= floor * layer);
            let relative = if expected.data.dtype().is_float() {
                tolerance * size
            } else {
                0.0
            };
            (gap > relative.max(4.0 * expected.noise) && !is_noise).then(|| {
                let text = format!(
                    "it is off by {gap:.3e}, which is {:.2e} of its own size",
                    gap / size
                );
                (expected, false, text)
            })
        });
        compared
            .chain(extra)
            .map(|(value, is_in_shape, text)| Difference {
                name: value.name.clone(),
                quantity: value.quantity,
                is_in_shape,
                text,
            })
    }
}
