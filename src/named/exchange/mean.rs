//! The weighted mean of several `NamedTensors`, as used in federated training.

use burn::tensor::TensorData;

use super::NamedTensors;
use super::check::is_finite;
use crate::error::Error;

impl NamedTensors {
    /// Returns the weighted mean of collections with the same names and shapes, such as the parameters of each client
    /// in federated training, weighted by its number of samples.
    ///
    /// The mean is computed in f64, and returned in the types of the first collection with a positive weight. A
    /// collection of weight 0 is left out.
    ///
    /// ```
    /// # use burn::tensor::TensorData;
    /// # use burn_data_parallel::NamedTensors;
    /// let [a, b] = [1.0_f32, 5.0].map(|w| NamedTensors::from([("w", TensorData::from([w]))]));
    /// let mean = NamedTensors::weighted_mean([(&a, 1.0), (&b, 3.0)])?;
    /// assert_eq!(mean["w"], TensorData::from([4.0_f32]));
    /// # Ok::<(), burn_data_parallel::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If a weight is negative or not finite, none is positive, or the collections differ in names or shapes or hold
    /// anything but finite floats. One [`Error::Mismatch`] lists it all.
    pub fn weighted_mean<'a>(
        parts: impl IntoIterator<Item = (&'a Self, f64)>,
    ) -> Result<Self, Error> {
        let mut problems = Vec::new();
        let mut counted = Vec::new();
        for (index, (part, weight)) in parts.into_iter().enumerate() {
            if !weight.is_finite() || weight < 0.0 {
                problems.push(format!(
                    "part {index} has the weight {weight}; it must be finite, and 0 or more"
                ));
            } else if weight > 0.0 {
                counted.push((index, part, weight));
            }
        }
        let Some(&(first_index, first, _)) = counted.first() else {
            problems.push("no part has a weight above 0; give at least one".to_owned());
            return Err(Error::Mismatch { problems });
        };
        for &(index, part, _) in &counted {
            let found = differences(part, first, first_index);
            problems.extend(found.iter().map(|text| format!("part {index} {text}")));
        }
        Error::unless_empty(problems)?;

        // Weights are divided by the largest weight, so that their sum cannot overflow.
        let largest = counted.iter().map(|part| part.2).fold(0.0, f64::max);
        let total: f64 = counted.iter().map(|part| part.2 / largest).sum();
        let mean = |(name, model): (&String, &TensorData)| {
            let mut sums = vec![0.0; model.num_elements()];
            for (_, part, weight) in &counted {
                let fraction = weight / largest / total;
                let terms = sums.iter_mut().zip(part[name].iter::<f64>());
                terms.for_each(|(sum, value)| *sum += value * fraction);
            }
            let mean = TensorData::new(sums, model.shape().clone());
            (name.clone(), mean.convert_dtype(model.dtype()))
        };
        Ok(first.iter().map(mean).collect())
    }
}

fn differences(part: &NamedTensors, first: &NamedTensors, first_index: usize) -> Vec<String> {
    let lacking = first.names().filter(|name| !part.contains(name));
    let lacking = lacking.map(|name| format!("lacks `{name}`, which part {first_index} has"));
    let unfit = part.iter().filter_map(|(name, data)| {
        let problem = match first.get(name).map(TensorData::shape) {
            None => format!(", which part {first_index} lacks"),
            Some(shape) if shape != data.shape() => {
                let (given, expected) = (data.shape().as_slice(), shape.as_slice());
                format!(" with shape {given:?}, not {expected:?}")
            }
            _ if !data.dtype().is_float() => format!(" of type {:?}, not a float", data.dtype()),
            _ if !is_finite(data) => " with NaN or infinite values".into(),
            _ => return None,
        };
        Some(format!("has `{name}`{problem}"))
    });
    lacking.chain(unfit).collect()
}
