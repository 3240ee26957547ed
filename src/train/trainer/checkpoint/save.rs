//! From the devices of all processes to the file.

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::path::Path;

use burn::module::Module;

use super::format::{Progress, Writer};
use super::frozen::LeftOut;
use super::{id_of, rounds};
use crate::comm::group::Call;
use crate::compat::Form;
use crate::error::Error;
use crate::params::Recorded;
use crate::train::sharded_weights::ShardedWeights;
use crate::train::trainer::Trainer;
use crate::util::file;
use crate::util::panics::catch_stage;
use crate::util::tensor::wide;

impl<M: Module, W> Trainer<M, W> {
    pub(super) fn write(
        &self,
        path: &Path,
        extra: impl FnOnce() -> Result<Option<Vec<u8>>, Error>,
    ) -> Result<(), Error> {
        let model = &self.state.model;
        model.collectively(|call| {
            model.open((call, "`save`"), || Ok(self.config.facts()), ())?;
            model.check_same(call)?;
            let (mut tensors, left_out) = (self.tensors("save")?, self.left_out(call)?);
            tensors.retain(|own| !left_out.contains_key(&own.path));
            let write = |out: &mut dyn Write| {
                let mut file = Writer::new(out, path);
                let forms = self.write_weights(&mut file, &tensors, left_out, call)?;
                self.write_average(&mut file, &tensors, call)?;
                file.extra(extra()?)?;
                self.write_optimizer(&mut file, &forms, call)?;
                file.finish()
            };
            catch_stage("save", || match model.group().is_main() {
                true => file::replace(path, write),
                false => write(&mut std::io::sink()),
            })?;
            call.vote()
        })
    }

    fn write_weights(
        &self,
        file: &mut Writer<'_>,
        tensors: &[Recorded],
        left_out: LeftOut,
        call: &Call,
    ) -> Result<Vec<Form>, Error> {
        let state = &self.state;
        let mut forms = Vec::from_iter(tensors.iter().map(|own| self.form_of(own)));
        for (form, Recorded { tensor, .. }) in forms.iter_mut().zip(tensors) {
            // What these become on the host is up to their back end.
            if tensor.is_quantized() || tensor.dtype().is_bool() {
                let data = state.model.mesh().transport.read_any(tensor.clone())?;
                (form.dtype, form.bytes) = (data.dtype(), data.as_bytes().len());
            }
        }
        let progress = Progress {
            steps: state.steps,
            attempts: state.attempts,
            loss_scale: state.precision.loss_scale,
            seed_salt: state.seed_salt,
            is_average_current: state.average.is_current,
            left_out,
        };
        file.begin(forms.clone(), progress.scalars())?;
        for round in rounds(&forms) {
            call.all_gather("a round of weights", ())?;
            for at in round {
                if let Some(data) = self.gather(call, &tensors[at])? {
                    file.tensor(data, &forms[at])?;
                }
            }
        }
        Ok(forms)
    }

    fn write_average(
        &self,
        file: &mut Writer<'_>,
        tensors: &[Recorded],
        call: &Call,
    ) -> Result<(), Error> {
        let (model, average) = (&self.state.model, &self.state.average);
        let span_len = |own: &Recorded| {
            let (sharded, weight) = self.sharded(&own.path)?;
            sharded.span_len(weight.entry)
        };
        let is_kept =
            |own: &&Recorded| average.has(&own.key(), span_len(own).unwrap_or(own.tensor.len()));
        let kept = || tensors.iter().filter(is_kept);
        let form = |own: &Recorded| {
            let (whole, dtype) = (self.form_of(own), wide(own.tensor.dtype()));
            let len = whole.shape.iter().product();
            Form {
                dtype,
                shape: vec![len],
                bytes: len * dtype.size(),
                ..whole
            }
        };
        file.begin(kept().map(form).collect(), BTreeMap::new())?;
        for own in kept() {
            let read = || average.read(&own.key(), &model.mesh().transport);
            let whole = match self.sharded(&own.path) {
                Some((_, weight)) => {
                    call.all_gather("the average of a weight", ())?;
                    ShardedWeights::join(call, weight, span_len(own).map(|_| read()).transpose()?)?
                }
                None => model.group().is_main().then(read).transpose()?,
            };
            whole.map_or(Ok(()), |whole| file.tensor(whole, &form(own)))?;
        }
        Ok(())
    }

    /// The state of a parameter that the model no longer has is left out.
    fn write_optimizer(
        &self,
        file: &mut Writer<'_>,
        forms: &[Form],
        call: &Call,
    ) -> Result<(), Error> {
        let (model, optimizer) = (&self.state.model, &self.state.optimizer);
        let mut seen = HashSet::new();
        for round in rounds(forms) {
            call.all_gather("a round of the optimizer's state", ())?;
            let new = forms[round].iter().filter(|form| seen.insert(form.id));
            let own =
                optimizer.save_of(&Vec::from_iter(new.map(id_of)), &model.mesh().transport)?;
            let whole = optimizer.gather(model.group(), call, own)?;
            file.record(whole.labelled(&optimizer.blank).into_pack())?;
        }
        Ok(())
    }
}
