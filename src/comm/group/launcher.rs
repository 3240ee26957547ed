//! Finding out whether a launcher has started this process as one of several.

use std::sync::Arc;

use super::wire::Post;
use crate::error::Error;

#[derive(Debug, PartialEq)]
pub(super) struct Launch {
    /// The environment variable that reveals the launcher, with its value, for error messages: "PMI_SIZE is 4".
    sign: String,
    /// Whether the variable in `sign` proves that there are other processes. A rank of 0 does not prove it.
    is_several: bool,
}

/// The environment variable that, set to 1, makes a process run by itself, whatever launched it.
const ALONE: &str = "BURN_DATA_PARALLEL_ALONE";

/// The variables in which `mpirun` gives the number of processes in the job. They are checked before Slurm's, because
/// inside a Slurm job `mpirun` starts its daemons through `srun`, whose variables the processes inherit.
const JOB_SIZES: [&str; 2] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"];
/// The variables that give the number of processes on this node. Hydra with `-pmi-port`, and Cray's PALS, set only
/// these and the process's rank.
const NODE_SIZES: [&str; 2] = ["MPI_LOCALNRANKS", "PALS_LOCAL_SIZE"];
const RANKS: [&str; 2] = ["PMI_ID", "PALS_RANKID"];
/// The variable in which `srun` gives its number of tasks. `SLURM_NTASKS` would not do, since a batch script has it
/// without `srun`.
const SLURM_SIZE: &str = "SLURM_STEP_NUM_TASKS";

const UNCONNECTED: &str = "so each would train by itself; launch with the `mpirun` of the MPI that the \
    program was built with, or give `srun` a `--mpi=pmix` or `--mpi=pmi2` which that MPI supports";

impl Launch {
    /// Whether the environment shows that other processes were launched with this process, even if MPI cannot reach
    /// them.
    pub(super) fn has_others() -> bool {
        Self::here().map_or(true, |launch| launch.is_some_and(|it| it.is_several))
    }

    /// Detects the launcher from this process's environment. Returns `None` if the process is alone.
    pub(super) fn here() -> Result<Option<Self>, Error> {
        Self::detect(|name| std::env::var(name).ok())
    }

    /// Detects the launcher from the environment variables that `variable` looks up. Returns `None` if the process is
    /// alone.
    fn detect(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, Error> {
        let number = |name: &str| variable(name)?.parse::<usize>().ok();
        let above = |name: &str, limit: usize| {
            number(name).map(|value| Self {
                sign: format!("{name} is {value}"),
                is_several: value > limit,
            })
        };
        if number(ALONE) == Some(1) {
            return Ok(None);
        }
        if let Some(launch) = JOB_SIZES.iter().find_map(|name| above(name, 1)) {
            return Ok(launch.is_several.then_some(launch));
        }
        if let Some(size @ 2..) = number("LOCAL_RANK").and(number("WORLD_SIZE")) {
            return Err(Error::config(format!(
                "a launcher such as `torchrun` has started {size} processes without MPI, so each would train \
                 by itself; launch with `mpirun` or `srun`, or set {ALONE}=1 if that is what you want"
            )));
        }
        let on_node = NODE_SIZES.iter().filter_map(|name| above(name, 1));
        let signs = on_node.chain(RANKS.iter().filter_map(|name| above(name, 0)));
        if let Some(launch) = signs.min_by_key(|launch| !launch.is_several) {
            return Ok(Some(launch));
        }
        let pmix = above("PMIX_RANK", 0);
        match above(SLURM_SIZE, 1) {
            None => Ok(pmix),
            Some(launch) if !launch.is_several => Ok(None),
            Some(Self { sign, .. }) if variable("SLURM_PTY_PORT").is_some() => {
                Err(Error::config(format!(
                    "this is a shell from `srun --pty`, where {sign} but no other task runs the program; set \
                 {ALONE}=1 to run by itself, or launch with `mpirun`"
                )))
            }
            Some(Self { sign, .. }) if pmix.is_none() && cfg!(feature = "mpi") => {
                Err(Error::config(format!(
                    "`srun` has started several processes without MPI ({sign}), {UNCONNECTED}"
                )))
            }
            launch => Ok(launch),
        }
    }

    /// Starts MPI, and returns this process's connection to the group and the name of its machine.
    #[cfg(feature = "mpi")]
    pub(super) fn join(self) -> Result<(Arc<Post>, String), Error> {
        let (post, host) = super::mpi::start()?;
        if self.is_several && post.mailbox.size == 1 {
            post.leave();
            return Err(Error::config(format!(
                "{}, but MPI gives each process a world of one, {UNCONNECTED}",
                self.sign
            )));
        }
        Ok((post, host))
    }

    #[cfg(not(feature = "mpi"))]
    pub(super) fn join(self) -> Result<(Arc<Post>, String), Error> {
        Err(Error::config(format!(
            "this process is one of several ({}), but it was built without MPI, so each would train by \
             itself; turn on the feature `mpi` of burn-data-parallel, or set {ALONE}=1 if that is what you want",
            self.sign
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect(variables: &[(&str, &str)]) -> Result<Option<Launch>, Error> {
        let find = |name: &str| variables.iter().find(|(key, _)| *key == name);
        Launch::detect(|name| find(name).map(|(_, value)| (*value).to_owned()))
    }

    #[test]
    fn only_a_launcher_makes_a_process_one_of_several() {
        let sign = |variables| {
            detect(variables)
                .unwrap()
                .map_or(String::new(), |launch| launch.sign)
        };
        assert_eq!(sign(&[]), "");
        assert_eq!(sign(&[("SLURM_NTASKS", "8"), ("SLURM_PROCID", "0")]), "");
        assert_eq!(sign(&[(SLURM_SIZE, "1"), ("PMIX_RANK", "0")]), "");
        assert_eq!(
            sign(&[(SLURM_SIZE, "2"), ("OMPI_COMM_WORLD_SIZE", "1")]),
            ""
        );
        assert_eq!(sign(&[("WORLD_SIZE", "2")]), "");
        assert_eq!(
            sign(&[(SLURM_SIZE, "2"), ("OMPI_COMM_WORLD_SIZE", "8")]),
            "OMPI_COMM_WORLD_SIZE is 8"
        );
        assert_eq!(
            sign(&[(SLURM_SIZE, "4"), ("PMIX_RANK", "3")]),
            "SLURM_STEP_NUM_TASKS is 4"
        );
        assert_eq!(sign(&[("PMI_SIZE", "3")]), "PMI_SIZE is 3");
        assert_eq!(sign(&[("PMIX_RANK", "0")]), "PMIX_RANK is 0");
        assert_eq!(
            sign(&[("PALS_LOCAL_SIZE", "1"), ("PALS_RANKID", "2")]),
            "PALS_RANKID is 2"
        );
    }

    #[test]
    fn srun_without_mpi_is_refused_with_the_cure() {
        let joined = detect(&[(SLURM_SIZE, "4")]).and_then(|launch| launch.unwrap().join());
        let cure = if cfg!(feature = "mpi") {
            "--mpi=pmix"
        } else {
            "the feature `mpi`"
        };
        assert!(joined.is_err_and(|error| error.to_string().contains(cure)));
    }
}
