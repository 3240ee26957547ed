//! Combining the processes' tensors, through host memory.

use burn::tensor::kind::Basic;
use burn::tensor::{Shape, Tensor, TensorData};

use super::ProcessGroup;
use super::call::Call;
use crate::device::transport::Transport;
use crate::error::Error;
use crate::util::bytes::concat;
use crate::util::tensor::AnyTensor;

/// How tensors are combined, element by element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduce {
    /// Their sum.
    Sum,
    /// The least.
    Min,
    /// The greatest.
    Max,
}

impl Reduce {
    /// Combines tensors of one shape, in order. The result has the type of the first.
    pub(crate) fn combine(self, all: &[TensorData]) -> TensorData {
        let mut values: Vec<f64> = all[0].iter().collect();
        for other in &all[1..] {
            for (a, b) in values.iter_mut().zip(other.iter::<f64>()) {
                *a = match self {
                    Self::Min if !a.is_nan() && !b.is_nan() => a.min(b),
                    Self::Max if !a.is_nan() && !b.is_nan() => a.max(b),
                    _ => *a + b,
                };
            }
        }
        TensorData::new(values, all[0].shape().clone()).convert_dtype(all[0].dtype())
    }
}

impl ProcessGroup {
    /// `tensor` combined over all processes, without a gradient. All get the same bits. A NaN in any gives NaN.
    ///
    /// Inside a replica's closure, use the function [`all_reduce`](crate::all_reduce).
    ///
    /// # Errors
    ///
    /// As [`barrier`](Self::barrier), or if the shapes, the types or the operations differ.
    pub fn all_reduce<const D: usize>(
        &self,
        tensor: Tensor<D>,
        op: Reduce,
    ) -> Result<Tensor<D>, Error> {
        let (shape, dtype) = (tensor.shape(), tensor.dtype());
        let topic = &format!(
            "`all_reduce` with {op:?} of {dtype:?} {:?}",
            shape.as_slice()
        );
        self.exchange(tensor, |call, own| {
            // Each process combines one slice, so that the traffic does not grow with their number.
            let (bytes, len) = (own.as_bytes(), own.num_elements());
            let slice = |rank: usize| {
                let [start, end] = [rank, rank + 1].map(|rank| rank * len / call.size());
                let bytes = concat(&[&bytes[start * dtype.size()..end * dtype.size()]]);
                vec![TensorData::from_bytes(bytes, [end - start], dtype)]
            };
            call.peers()
                .for_each(|to| call.send([to], topic, (&(), slice(to))));
            let terms = call.receive_all(topic, ((), slice(call.rank())))?;
            let terms = Vec::from_iter(terms.into_iter().flat_map(|((), terms)| terms));
            let slices = call.all_gather_data(topic, op.combine(&terms))?;
            Ok(concatenate(&slices, shape))
        })
    }

    /// The sum of the `values` of all processes, each of which may have any number. It suits a metric that
    /// [`evaluate`](crate::Trainer::evaluate) has given for each batch. All get the same bits.
    ///
    /// # Errors
    ///
    /// As [`barrier`](Self::barrier).
    pub fn sum(&self, values: impl IntoIterator<Item = f64>) -> Result<f64, Error> {
        let own = values.into_iter().fold(0.0, |sum, value| sum + value);
        self.call(|call| Ok(call.all_gather("`sum`", own)?.iter().sum()))
    }

    /// The rows of all processes, in the order of their ranks and without a gradient. Their numbers may differ.
    ///
    /// # Errors
    ///
    /// As [`barrier`](Self::barrier), or if the tensors differ in their kind or in another dimension than the first.
    pub fn all_gather<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
    ) -> Result<Tensor<D, K>, Error> {
        let mut dims = tensor.dims();
        let topic = format!(
            "`all_gather` of {:?} rows of shape {:?}",
            K::KIND,
            &dims[1..]
        );
        self.exchange(tensor, |call, own| {
            let all = call.all_gather_data(&topic, own)?;
            dims[0] = all.iter().map(|data| data.shape()[0]).sum();
            Ok(concatenate(&all, dims.into()))
        })
    }

    /// What `work` makes of the data of `tensor`, on its device.
    fn exchange<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        work: impl FnOnce(&Call, TensorData) -> Result<TensorData, Error>,
    ) -> Result<Tensor<D, K>, Error> {
        let (device, shape) = (tensor.device(), tensor.shape());
        if self.is_alone() {
            let plain = AnyTensor::new(tensor).without_autodiff();
            return Ok(plain.with_context(&device).into_tensor(shape));
        }
        self.call(|call| {
            let data = work(call, Transport::default().read(tensor)?)?;
            let shape = data.shape().clone();
            let result = AnyTensor::from_data(data, &device).into_tensor(shape);
            call.vote().map(|()| result)
        })
    }
}

/// The elements of `all`, which have one type, one after another.
pub(crate) fn concatenate(all: &[TensorData], shape: Shape) -> TensorData {
    let bytes = Vec::from_iter(all.iter().map(TensorData::as_bytes));
    TensorData::from_bytes(concat(&bytes), shape, all[0].dtype())
}

impl Call {
    /// The tensor of each process, in the type of `own`. Back ends differ in their ints and bools.
    pub(crate) fn all_gather_data(
        &self,
        topic: &str,
        own: TensorData,
    ) -> Result<Vec<TensorData>, Error> {
        let dtype = own.dtype();
        let all = self
            .all_gather_payloads(topic, ((), vec![own]))?
            .into_iter();
        Ok(Vec::from_iter(
            all.flat_map(|((), data)| data)
                .map(|data| data.convert_dtype(dtype)),
        ))
    }

    /// The tensor of each process, on the device of `own`, which stands in its place as it is.
    pub(crate) fn all_gather_tensors<const D: usize, K: Basic>(
        &self,
        topic: &str,
        own: Tensor<D, K>,
        transport: &Transport,
    ) -> Result<Vec<Tensor<D, K>>, Error> {
        if self.is_alone() {
            return Ok(vec![own]);
        }
        let (device, data) = (own.device(), transport.read(own.clone())?);
        let tensor = |(rank, data): (usize, TensorData)| match rank == self.rank() {
            true => own.clone(),
            false => {
                let shape = data.shape().clone();
                AnyTensor::from_data(data, &device).into_tensor(shape)
            }
        };
        let all = self.all_gather_data(topic, data)?;
        Ok(all.into_iter().enumerate().map(tensor).collect())
    }
}
