//! The recorded results of one run of a model, and the comparison of two runs.

use std::collections::HashMap;

use burn::module::Module;
use burn::optim::GradientsParams;
use burn::tensor::{DType, Tensor, TensorData};
use itertools::izip;

use crate::device::transport::Transport;
use crate::engine::batch::{Gather, Meaning, Shard, leaves};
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

/// The results of one run of a model, kept to compare a parallel run with a single-device run: the outputs, the loss,
/// the gradients and the running statistics, in that order.
#[derive(Default)]
pub(super) struct Answer {
    values: Vec<Value>,
    /// For each term of the loss, whether the user declared it a sum rather than a mean. Only the single-device
    /// reference run fills this in.
    pub(super) are_sums: Vec<bool>,
    /// The machine epsilon of the least precise float type in the model or the outputs, which sets the tolerance.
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
    let distance = |(a, b): (f64, f64)| match a - b {
        _ if a == b || (a.is_nan() && b.is_nan()) => 0.0,
        gap if gap.is_nan() => f64::INFINITY,
        gap => gap,
    };
    norm(a.iter().zip(b.iter()).map(distance))
}

impl Value {
    fn difference(&self, text: impl Into<String>, is_in_shape: bool) -> Difference {
        Difference {
            name: self.name.clone(),
            quantity: self.quantity,
            is_in_shape,
            text: text.into(),
        }
    }

    /// Returns the name up to its last dot, which is the same for all gradients of one layer.
    fn layer(&self) -> &str {
        self.name.rsplit_once('.').map_or("", |(layer, _)| layer)
    }
}

impl Answer {
    /// Records the output of a run, and the running statistics that the run left in `net`, for later comparison.
    pub(super) fn new<M: Module, O: Gather>(
        net: &M,
        output: Shard<O>,
        transport: &Transport,
    ) -> Result<Self, Error> {
        let mut answer = Self::default();
        for leaf in leaves(output, transport)? {
            answer.coarsen(leaf.data.dtype());
            answer.push(leaf.path, Quantity::Output(leaf.meaning), leaf.data);
        }
        let (layout, places) = (Layout::of(net), places(net));
        for entry in &layout.entries {
            answer.coarsen(entry.dtype);
        }
        for (index, state) in read_state(net, &layout) {
            answer.coarsen(state.dtype());
            let name = format!("state of {}", places[index].path);
            answer.push(name, Quantity::State, transport.read(state.into_flat())?);
        }
        Ok(answer)
    }

    pub(super) fn with_loss<M: Module>(
        mut self,
        loss: Tensor<1>,
        grads: GradientsParams,
        net: &M,
        transport: &Transport,
    ) -> Result<Self, Error> {
        self.push("loss".to_owned(), Quantity::Loss, transport.read(loss)?);
        let grads = take_gradients(net, grads);
        for (grad, place, entry) in izip!(grads, places(net), Layout::of(net).entries) {
            let data = match grad {
                Some(grad) => transport.read(grad)?,
                None if entry.role == Role::Trainable => TensorData::zeros::<f32, _>([entry.len]),
                None => continue,
            };
            let name = format!("gradient of {}", place.path);
            self.push(name, Quantity::Gradient, data);
        }
        self.values
            .sort_by_key(|value| value.quantity == Quantity::State);
        Ok(self)
    }

    fn push(&mut self, name: String, quantity: Quantity, data: TensorData) {
        self.values.push(Value {
            name,
            quantity,
            data,
            noise: 0.0,
        });
    }

    fn values_of(&self, quantity: Quantity) -> impl Iterator<Item = &Value> {
        self.values.iter().filter(move |it| it.quantity == quantity)
    }

    fn by_name(&self) -> HashMap<&String, &Value> {
        HashMap::from_iter(self.values.iter().map(|value| (&value.name, value)))
    }

    /// Widens the tolerance of comparisons with these results to cover rounding in `dtype`.
    pub(super) fn coarsen(&mut self, dtype: DType) {
        self.resolution = self.resolution.max(resolution(dtype));
    }

    /// Describes the first output declared as a `Mean` that differs from its value in `oracle`, the single-device
    /// reference, if that value is finite. If any mean has "loss" in its name, only the means so named are compared.
    #[cfg(feature = "train")]
    pub(super) fn loss_difference(&self, oracle: &Self) -> Option<String> {
        let means = || oracle.values_of(Quantity::Output(Meaning::Mean));
        let has_loss = means().any(|value| value.name.contains("loss"));
        let mut compared = means().filter(|value| !has_loss || value.name.contains("loss"));
        let (ours, tolerance) = (self.by_name(), (8.0 * oracle.resolution).max(1e-4));
        compared.find_map(|value| {
            let Value { name, data, .. } = value;
            let split: f64 = ours.get(name)?.data.iter::<f64>().sum();
            let whole: f64 = data.iter::<f64>().sum();
            // The absolute 1e-6 covers a loss that would be zero without rounding.
            let allowed = (tolerance * size(data) + 1e-6).max(4.0 * value.noise);
            let is_near = (split - whole).abs() <= allowed;
            (whole.is_finite() && !is_near).then(|| {
                format!("`{name}` is {whole} for the whole batch, but {split} from its shards")
            })
        })
    }

    /// Widens each tensor's tolerance (`noise`) to its distance from the same tensor in `other`, the results of a run
    /// that differs from this one only through rounding.
    pub(super) fn allow_for(&mut self, other: &Self) {
        let others = other.by_name();
        for value in &mut self.values {
            let gap = others.get(&value.name).map(|it| gap(&value.data, &it.data));
            if let Some(gap) = gap.filter(|gap| gap.is_finite()) {
                value.noise = value.noise.max(gap);
            }
        }
    }

    /// Describes the first tensor that differs from `oracle`, the single-device reference, by more than rounding would.
    pub(super) fn difference(&self, oracle: &Self) -> Option<Difference> {
        // Sums in another order lose a few bits, and a GPU's f32 products may keep only ten.
        let tolerance = match oracle.resolution {
            fine if fine <= f64::EPSILON => 1e-9,
            coarse => (8.0 * coarse).max(1e-3),
        };
        // A gradient that is zero in theory is all rounding noise, so it is judged against its whole layer's norm.
        let mut layers = HashMap::new();
        for value in oracle.values_of(Quantity::Gradient) {
            let norm: &mut f64 = layers.entry(value.layer()).or_default();
            *norm = norm.hypot(size(&value.data));
        }
        let floor = (100.0 * oracle.resolution).min(tolerance / 4.0);

        let (ours, theirs) = (self.by_name(), oracle.by_name());
        for expected in &oracle.values {
            let Some(actual) = ours.get(&expected.name) else {
                return Some(expected.difference("the replicas give no such value", true));
            };
            let [found, wanted] = [actual, expected].map(|value| value.data.shape().as_slice());
            if found != wanted {
                let text = format!("its shape is {found:?}, and not {wanted:?}");
                return Some(expected.difference(text, true));
            }
            let (gap, size) = (gap(&actual.data, &expected.data), size(&expected.data));
            let is_noise = expected.quantity == Quantity::Gradient
                && size.max(gap) <= floor * layers[expected.layer()];
            let is_float = expected.data.dtype().is_float();
            let relative = if is_float { tolerance * size } else { 0.0 };
            if gap > relative.max(4.0 * expected.noise) && !is_noise {
                let share = gap / size;
                let text = format!("it is off by {gap:.3e}, which is {share:.2e} of its own size");
                return Some(expected.difference(text, false));
            }
        }
        let is_extra = |value: &&Value| !theirs.contains_key(&value.name);
        let extra = self.values.iter().find(is_extra)?;
        Some(extra.difference("one device has no such value", true))
    }
}
