//! A tensor whose kind and number of dimensions are known only at run time.

use std::ops::Range;

use burn::tensor::kind::{Basic, Kind};
use burn::tensor::{Bool, DType, Device, Int, Shape, Tensor, TensorData};

use super::ops::{Flat, cast, with_context};

/// Any tensor, so that the code which moves tensors is written and compiled once.
///
/// burn keeps a tensor's shape in the tensor, and its number of dimensions in the type alone. So
/// each variant holds a tensor of any shape under the name `Tensor<1>`, and only operations that do
/// not look at that number are used on it.
#[derive(Clone, Debug)]
pub(crate) enum AnyTensor {
    Float(Tensor<1>),
    Int(Tensor<1, Int>),
    Bool(Tensor<1, Bool>),
}

macro_rules! any {
    ($any:expr, |$tensor:ident| $body:expr) => {
        match $any {
            AnyTensor::Float($tensor) => $body,
            AnyTensor::Int($tensor) => $body,
            AnyTensor::Bool($tensor) => $body,
        }
    };
}

/// Evaluates `$body` with the constant `$D` set to `$ndim`.
macro_rules! with_ndim {
    ($ndim:expr, |$D:ident| $body:expr) => {
        $crate::util::tensor::with_ndim!($ndim, $D, $body, 1 2 3 4 5 6 7 8)
    };
    ($ndim:expr, $D:ident, $body:expr, $($n:literal)*) => {
        match $ndim {
            $($n => {
                const $D: usize = $n;
                $body
            })*
            ndim => panic!("burn has no parameters with {ndim} dimensions"),
        }
    };
}

pub(crate) use with_ndim;

impl<const D: usize, K: Basic> From<Tensor<D, K>> for AnyTensor {
    fn from(tensor: Tensor<D, K>) -> Self {
        match K::KIND {
            Kind::Float => Self::Float(Tensor::from_bridge(tensor.into_bridge())),
            Kind::Int => Self::Int(Tensor::from_bridge(tensor.into_bridge())),
            // burn leaves the result of comparing ints marked as an int, which `from_bridge` refuses.
            Kind::Bool => Self::Bool(Tensor::from_dispatch(tensor.into_dispatch())),
        }
    }
}

impl AnyTensor {
    /// A flat tensor of `data` on `device`, with that device's autodiff settings. Bools take the
    /// type that the device stores them in.
    pub(crate) fn from_data(data: TensorData, device: &Device) -> Self {
        let len = data.num_elements();
        let (bytes, _, dtype) = data.into_parts();
        let data = TensorData::from_bytes(bytes, [len], dtype);
        match dtype {
            _ if dtype.is_bool() => Self::Bool(Tensor::from_data(data, device)),
            _ if dtype.is_float() => Self::Float(Tensor::from_data(data, (device, dtype))),
            _ => Self::Int(Tensor::from_data(data, (device, dtype))),
        }
    }

    /// Converts back to a typed tensor of the original `shape`, since a transfer may have flattened the tensor.
    pub(crate) fn into_tensor<const D: usize, K: Basic>(self, shape: Shape) -> Tensor<D, K> {
        match self.shape() == shape {
            true => self.into_typed(),
            false => self.into_typed::<1, K>().reshape(shape),
        }
    }

    pub(crate) fn reshape(self, shape: Shape) -> Self {
        if self.shape() == shape {
            return self;
        }
        with_ndim!(shape.num_dims(), |D| any!(self, |tensor| Self::from(
            tensor.reshape::<D, _>(shape)
        )))
    }

    /// Returns the tensor, which must be a float tensor, flattened.
    pub(crate) fn into_flat(self) -> Flat {
        self.into_flat_of()
    }

    /// Returns the tensor, which must be of the kind `K`, flattened.
    pub(crate) fn into_flat_of<K: Basic>(self) -> Tensor<1, K> {
        let shape = Shape::new([self.len()]);
        self.into_tensor(shape)
    }

    /// Converts back to a typed tensor, and leaves its shape as it is. Code that ignores the number of dimensions may
    /// ask for a `Tensor<1>` of any shape.
    pub(crate) fn into_typed<const D: usize, K: Basic>(self) -> Tensor<D, K> {
        Tensor::from_bridge(any!(self, |tensor| tensor.into_bridge()))
    }

    pub(crate) fn shape(&self) -> Shape {
        any!(self, |tensor| tensor.shape())
    }

    pub(crate) fn len(&self) -> usize {
        self.shape().num_elements()
    }

    pub(crate) fn dtype(&self) -> DType {
        any!(self, |tensor| tensor.dtype())
    }

    pub(crate) fn bytes(&self) -> usize {
        match self.dtype() {
            DType::QFloat(scheme) => self.len() * scheme.size_bits_value() / 8,
            dtype => self.len() * dtype.size(),
        }
    }

    pub(crate) fn device(&self) -> Device {
        any!(self, |tensor| tensor.device())
    }

    pub(crate) fn is_tracked(&self) -> bool {
        matches!(self, Self::Float(tensor) if tensor.is_tracked())
    }

    pub(crate) fn is_quantized(&self) -> bool {
        matches!(self.dtype(), DType::QFloat(_))
    }

    pub(crate) fn without_autodiff(self) -> Self {
        any!(self, |tensor| Self::from(tensor.without_autodiff()))
    }

    /// Gives this tensor, which has no autodiff, the autodiff settings of `device`, without moving it there.
    pub(crate) fn with_context(self, device: &Device) -> Self {
        any!(self, |tensor| Self::from(with_context(tensor, device)))
    }

    /// Moves the tensor with burn's `to_device`. Only the code that implements `Transport`'s copies may call this,
    /// since some pairs of devices need special handling.
    pub(crate) fn move_to(self, device: &Device) -> Self {
        any!(self, |tensor| Self::from(tensor.to_device(device)))
    }

    pub(crate) async fn into_data(self) -> Result<TensorData, String> {
        any!(self, |tensor| tensor.into_data_async().await).map_err(|error| error.to_string())
    }

    /// Flattens the tensor to one dimension, and dequantizes it if it is quantized.
    pub(crate) fn flatten(self) -> Self {
        let shape = Shape::new([self.len()]);
        match self {
            Self::Float(tensor) if !tensor.dtype().is_float() => {
                Self::Float(tensor.dequantize()).flatten()
            }
            _ => self.reshape(shape),
        }
    }

    /// Returns the elements in `range` of the flattened tensor.
    pub(crate) fn slice(self, range: Range<usize>) -> Self {
        match range.len() == self.len() {
            true => self.flatten(),
            false => any!(self.flatten(), |tensor| Self::from(tensor.slice(range))),
        }
    }

    /// Returns a tensor that holds 1 if two tensors of the same dtype and size are equal, and 0 if not. A NaN is
    /// unequal to everything, and 0 is unequal to -0.
    pub(crate) fn equals(self, other: Self) -> Flat {
        let equal = match (self.flatten(), other.flatten()) {
            // Comparing the reciprocals too tells 0 from -0.
            (Self::Float(a), Self::Float(b)) => {
                (a.clone().equal(b.clone())).bool_and(a.recip().equal(b.recip()))
            }
            (Self::Int(a), Self::Int(b)) => a.equal(b),
            (Self::Bool(a), Self::Bool(b)) => a.equal(b),
            _ => unreachable!("tensors of one type are of one kind"),
        };
        equal.all().float()
    }

    /// Returns the first element as an untracked f32, or `None` if the tensor is empty. Reading that element is a cheap
    /// way to wait for the tensor.
    pub(crate) fn corner(self) -> Option<Flat> {
        let first = (self.len() > 0).then(|| self.without_autodiff().slice(0..1))?;
        let first = match first {
            Self::Float(first) => first,
            Self::Int(first) => first.float(),
            Self::Bool(first) => first.float(),
        };
        Some(cast(first, DType::F32))
    }
}
