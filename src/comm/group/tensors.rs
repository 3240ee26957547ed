//! Combining the processes' tensors, through host memory.

use burn::tensor::kind::Basic;
use burn::tensor::{Device, Tensor, TensorData};

use super::ProcessGroup;
use super::call::Call;
use crate::device::transport::Transport;
use crate::error::Error;
use crate::util::bytes::{concatenate, copy_out};
use crate::util::tensor::AnyTensor;

/// How tensors are combined, element by element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduce {
    /// The sum of the elements.
    Sum,
    /// The least element.
    Min,
    /// The greatest element.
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
    /// Combines `tensor` over all processes with `op`. The result has no gradient, and the same bits in every process.
    /// An element that is NaN in any process is NaN in the result.
    ///
    /// Inside a replica's closure, use the function [`all_reduce`](crate::all_reduce).
    ///
    /// # Errors
    ///
    /// In the cases where [`barrier`](Self::barrier) fails, or if the processes' shapes, types or operations differ.
    pub fn all_reduce<const D: usize>(
        &self,
        tensor: Tensor<D>,
        op: Reduce,
    ) -> Result<Tensor<D>, Error> {
        let (dims, dtype) = (tensor.dims(), tensor.dtype());
        let topic = &format!("`all_reduce` with {op:?} of {dtype:?} {dims:?}");
        self.exchange(tensor, |call, own| {
            // Each process combines one slice of the tensor, so that its traffic does not grow with the number of
            // processes.
            let len = own.num_elements();
            let slice = |rank: usize| {
                let [start, end] = [rank, rank + 1].map(|rank| rank * len / call.size());
                vec![copy_out(&own, start, [end - start])]
            };
            for to in call.peers() {
                call.send([to], topic, &(), slice(to));
            }
            let terms = call.receive_all(topic, ((), slice(call.rank())))?;
            let terms = Vec::from_iter(terms.into_iter().flat_map(|((), terms)| terms));
            let slices = call.all_gather_data(topic, op.combine(&terms))?;
            Ok(concatenate(&slices, dims))
        })
    }

    /// Returns the sum of the `values` of all processes, with the same bits in each. A process may pass any number of
    /// values, such as a metric that [`evaluate`](crate::Trainer::evaluate) has returned for each batch.
    ///
    /// # Errors
    ///
    /// In the cases where [`barrier`](Self::barrier) fails.
    pub fn sum(&self, values: impl IntoIterator<Item = f64>) -> Result<f64, Error> {
        let own = values.into_iter().fold(0.0, |sum, value| sum + value);
        self.call(|call| Ok(call.all_gather("`sum`", own)?.iter().sum()))
    }

    /// Returns the rows of all processes, concatenated in rank order and without a gradient. The processes may pass
    /// different numbers of rows.
    ///
    /// # Errors
    ///
    /// In the cases where [`barrier`](Self::barrier) fails, or if the tensors differ in their kind or in any dimension
    /// but the first.
    pub fn all_gather<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
    ) -> Result<Tensor<D, K>, Error> {
        let mut dims = tensor.dims();
        let (kind, row) = (K::KIND, &dims[1..]);
        let topic = format!("`all_gather` of {kind:?} rows of shape {row:?}");
        self.exchange(tensor, |call, own| {
            let all = call.all_gather_data(&topic, own)?;
            dims[0] = all.iter().map(|data| data.shape()[0]).sum();
            Ok(concatenate(&all, dims))
        })
    }

    /// Reads `tensor` into host memory, runs `work` on the data as a collective call, and returns the result on the
    /// tensor's device. A process that is alone gets `tensor` back, without its gradient.
    fn exchange<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        work: impl FnOnce(&Call, TensorData) -> Result<TensorData, Error>,
    ) -> Result<Tensor<D, K>, Error> {
        let device = tensor.device();
        if self.is_alone() {
            let plain = AnyTensor::from(tensor).without_autodiff();
            return Ok(plain.with_context(&device).into_typed());
        }
        self.call(|call| {
            let data = work(call, Transport::default().read(tensor)?)?;
            let result = upload(data, &device);
            call.vote().map(|()| result)
        })
    }
}

/// Makes a tensor on `device` that keeps the float or int type of `data`.
fn upload<const D: usize, K: Basic>(data: TensorData, device: &Device) -> Tensor<D, K> {
    let shape = data.shape().clone();
    AnyTensor::from_data(data, device).into_tensor(shape)
}

impl Call {
    /// Returns every process's tensor data in rank order, converted to the type of `own`, because back ends differ in
    /// their int and bool types.
    pub(crate) fn all_gather_data(
        &self,
        topic: &str,
        own: TensorData,
    ) -> Result<Vec<TensorData>, Error> {
        let dtype = own.dtype();
        let all = self.all_gather_payloads(topic, ((), vec![own]))?;
        let all = all.into_iter().flat_map(|((), data)| data);
        Ok(all.map(|data| data.convert_dtype(dtype)).collect())
    }

    /// Returns every process's tensor in rank order, on the device of `own`. This process's tensor is `own` itself, not
    /// a copy.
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
            false => upload(data, &device),
        };
        let all = self.all_gather_data(topic, data)?;
        Ok(all.into_iter().enumerate().map(tensor).collect())
    }
}
