//! Finding a module's running statistics.
//!
//! A visitor sees a running statistic as a parameter, and cannot tell it from a frozen one. But a
//! parameter takes the id that a mapper gives it, and a statistic keeps its own.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::Tensor;

/// For each float tensor of `module`, in the order of a visit, whether it is a running statistic. Lazy parameters stay
/// uninitialised.
pub(crate) fn find_statistics<M: Module>(module: M) -> Vec<bool> {
    let mut probe = Probe {
        marker: ParamId::new(),
        kept_id: Vec::new(),
    };
    module.map(&mut probe).visit(&mut probe);
    probe.kept_id
}

struct Probe {
    marker: ParamId,
    kept_id: Vec<bool>,
}

impl ModuleMapper for Probe {
    fn map_float<const D: usize>(&mut self, mut param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.id = self.marker;
        param
    }
}

impl ModuleVisitor for Probe {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.kept_id.push(param.id != self.marker);
    }
}

#[cfg(all(test, feature = "flex"))]
mod tests {
    use burn::module::Module;
    use burn::nn::BatchNormConfig;
    use burn::tensor::Device;

    #[test]
    fn only_statistics_still_ignore_a_mappers_id() {
        let norm = BatchNormConfig::new(1).init(&Device::flex()).freeze();
        assert_eq!(super::find_statistics(norm), [false, false, true, true]);
    }
}
