//! The collection of named tensors.

use std::collections::BTreeMap;
use std::ops::Index;

use burn::tensor::TensorData;
use derive_more::IntoIterator;

use crate::error::Error;

/// Tensors by name, in host memory, ordered by name.
///
/// The order does not depend on where the tensors came from. To exchange them with a program that uses plain lists in
/// the order of declaration, look them up by [`parameter_names`](crate::Exchange::parameter_names).
///
/// ```
/// use burn::tensor::TensorData;
/// use burn_data_parallel::NamedTensors;
///
/// let mut values = NamedTensors::new();
/// values.insert("weight", TensorData::from([1.0_f32, 2.0]));
/// assert_eq!(NamedTensors::from_bytes(&values.to_bytes()?)?, values);
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, IntoIterator)]
#[into_iterator(owned, ref, ref_mut)]
pub struct NamedTensors(BTreeMap<String, TensorData>);

impl NamedTensors {
    /// An empty collection.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor, and returns the tensor that was stored under `name` before, if any.
    pub fn insert(&mut self, name: impl Into<String>, data: TensorData) -> Option<TensorData> {
        self.0.insert(name.into(), data)
    }

    /// Removes and returns the tensor called `name`.
    pub fn remove(&mut self, name: &str) -> Option<TensorData> {
        self.0.remove(name)
    }

    /// Keeps the tensors for which `keep` is true.
    pub fn retain(&mut self, mut keep: impl FnMut(&str, &TensorData) -> bool) {
        self.0.retain(|name, data| keep(name, data));
    }

    /// Renames each tensor to what `new_name` returns for its current name.
    ///
    /// ```
    /// # use burn::tensor::TensorData;
    /// # use burn_data_parallel::NamedTensors;
    /// let values = NamedTensors::from([("fc.bias", TensorData::from([1.0_f32]))]);
    /// assert!(values.rename(|name| name.replace("fc.", "head."))?.contains("head.bias"));
    /// # Ok::<(), burn_data_parallel::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If two tensors get the same new name.
    pub fn rename(self, mut new_name: impl FnMut(&str) -> String) -> Result<Self, Error> {
        renamed(self.0, |name| Some(new_name(name))).map(Self)
    }

    /// The tensor called `name`.
    pub fn get(&self, name: &str) -> Option<&TensorData> {
        self.0.get(name)
    }

    /// Returns a mutable reference to the tensor called `name`.
    pub fn get_mut(&mut self, name: &str) -> Option<&mut TensorData> {
        self.0.get_mut(name)
    }

    /// Whether a tensor is called `name`.
    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// The number of tensors.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no tensors.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The names, in order.
    pub fn names(&self) -> impl DoubleEndedIterator<Item = &str> + ExactSizeIterator {
        self.0.keys().map(String::as_str)
    }

    /// The names and tensors, in order.
    pub fn iter(&self) -> <&Self as IntoIterator>::IntoIter {
        self.0.iter()
    }

    /// Iterates over the names and mutable references to the tensors, ordered by name.
    pub fn iter_mut(&mut self) -> <&mut Self as IntoIterator>::IntoIter {
        self.0.iter_mut()
    }
}

/// Applies `new_name` to the keys of `all`, and drops the entries for which it returns `None`. Fails if two entries get
/// the same name.
pub(super) fn renamed<T>(
    all: BTreeMap<String, T>,
    mut new_name: impl FnMut(&str) -> Option<String>,
) -> Result<BTreeMap<String, T>, Error> {
    let (mut kept, mut old_names, mut problems) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
    for (old, value) in all {
        let Some(new) = new_name(&old) else { continue };
        if let Some(other) = old_names.insert(new.clone(), old.clone()) {
            problems.push(format!(
                "`{other}` and `{old}` both become `{new}`; remove one, or rename it otherwise"
            ));
        }
        kept.insert(new, value);
    }
    Error::unless_empty(problems).map(|()| kept)
}

/// # Panics
///
/// If no tensor has the name.
impl Index<&str> for NamedTensors {
    type Output = TensorData;

    fn index(&self, name: &str) -> &TensorData {
        self.get(name)
            .unwrap_or_else(|| panic!("no tensor is named `{name}`"))
    }
}

impl<S: Into<String>> Extend<(S, TensorData)> for NamedTensors {
    fn extend<I: IntoIterator<Item = (S, TensorData)>>(&mut self, tensors: I) {
        let tensors = tensors.into_iter();
        self.0
            .extend(tensors.map(|(name, data)| (name.into(), data)));
    }
}

impl<S: Into<String>> FromIterator<(S, TensorData)> for NamedTensors {
    fn from_iter<I: IntoIterator<Item = (S, TensorData)>>(tensors: I) -> Self {
        let mut all = Self::new();
        all.extend(tensors);
        all
    }
}

impl<S: Into<String>, const N: usize> From<[(S, TensorData); N]> for NamedTensors {
    fn from(tensors: [(S, TensorData); N]) -> Self {
        tensors.into_iter().collect()
    }
}
