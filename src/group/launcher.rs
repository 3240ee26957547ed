//! Finding out whether a launcher has started this process as one of several.

use super::wire::Post;
use crate::error::Error;

#[derive(Debug, PartialEq)]
pub(super) struct Launch {
    /// The number of processes, and the variable that gives it. A PMIx launcher need not say.
    size: Option<(usize, &'static str)>,
}

/// `mpirun`'s come first. Inside a Slurm job it starts its daemons through `srun`, whose variables its
/// processes inherit. A batch script has `SLURM_NTASKS` and more, but only `srun` sets this one.
const SIZES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", SLURM_SIZE];
const SLURM_SIZE: &str = "SLURM_STEP_NUM_TASKS";

const UNCONNECTED: &str = "so each would train by itself; launch with the `mpirun` of the MPI that the \
    program was built with, or give `srun` a `--mpi=pmix` or `--mpi=pmi2` which that MPI supports";

impl Launch {
    /// `None` if the process is alone. `variable` reads its environment.
    pub(super) fn detect(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, Error> {
        let size = SIZES
            .into_iter()
            .find_map(|name| Some((variable(name)?.parse().ok()?, name)));
        let has_pmix = variable("PMIX_RANK").is_some();
        match size {
            Some((0 | 1, _)) => Ok(None),
            Some((size, SLURM_SIZE)) if !has_pmix && cfg!(feature = "mpi") => Err(Error::config(
                format!("`srun` has started {size} processes without MPI, {UNCONNECTED}"),
            )),
            None if !has_pmix => Ok(None),
            size => Ok(Some(Self { size })),
        }
    }

    /// This process's end of the group, and the name of its machine.
    #[cfg(feature = "mpi")]
    pub(super) fn join(self) -> Result<(Post, String), Error> {
        let (post, host) = super::mpi::start()?;
        match self.size {
            Some((size, name)) if post.size == 1 => {
                post.leave();
                Err(Error::config(format!(
                    "{name} is {size}, but MPI gives each process a world of one, {UNCONNECTED}"
                )))
            }
            _ => Ok((post, host)),
        }
    }

    #[cfg(not(feature = "mpi"))]
    pub(super) fn join(self) -> Result<(Post, String), Error> {
        let sign = self
            .size
            .map_or("PMIX_RANK is set".to_owned(), |(size, name)| {
                format!("{name} is {size}")
            });
        Err(Error::config(format!(
            "this process is one of several ({sign}), but it was built without MPI, so each would \
             train by itself; turn on the feature `mpi` of burn-data-parallel"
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
        let size = |variables| {
            detect(variables)
                .unwrap()
                .map(|launch| launch.size.map(|(size, _)| size))
        };
        assert_eq!(size(&[]), None);
        assert_eq!(size(&[("SLURM_NTASKS", "8"), ("SLURM_PROCID", "0")]), None);
        assert_eq!(size(&[(SLURM_SIZE, "1"), ("PMIX_RANK", "0")]), None);
        assert_eq!(
            size(&[(SLURM_SIZE, "2"), ("OMPI_COMM_WORLD_SIZE", "1")]),
            None
        );
        assert_eq!(
            size(&[(SLURM_SIZE, "2"), ("OMPI_COMM_WORLD_SIZE", "8")]),
            Some(Some(8))
        );
        assert_eq!(
            size(&[(SLURM_SIZE, "4"), ("PMIX_RANK", "3")]),
            Some(Some(4))
        );
        assert_eq!(size(&[("PMI_SIZE", "3")]), Some(Some(3)));
        assert_eq!(size(&[("PMIX_RANK", "0")]), Some(None));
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
