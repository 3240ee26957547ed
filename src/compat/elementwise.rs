//! Finding out whether an optimizer treats each element of a parameter by itself.
//!
//! A parameter's update can be sharded among replicas only if the optimizer is element-wise. A `ModuleOptimizer` hides
//! its type, its groups and their clipping, so it is put to two tests. The first takes no step, since an unknown
//! optimizer may count its calls: the optimizer's state must have the fields of one of burn's element-wise rules. The
//! second finds what the first leaves open, such as clipping by norm: a few steps on a tiny tensor must give the same
//! weights whole and in halves.

use burn::optim::ModuleOptimizer;
use burn::tensor::{DType, Shape, Tensor};
use itertools::Itertools;

use super::optimizer_record::VELOCITY;
use super::{ParamName, SavedState, loaded_type, step_parameter};
use crate::util::panics::catch;
use crate::util::tensor::Flat;

const SGD: &[&str] = &[VELOCITY];

/// The state fields of each of burn's element-wise optimizers. A `time` field is a number, and the others are tensors.
const RULES: [&[&str]; 6] = [
    SGD,
    // Adam and AdamW
    &[
        "momentum.max_moment_2",
        "momentum.moment_1",
        "momentum.moment_2",
        "momentum.time",
    ],
    // AdaGrad
    &["lr_decay.sum", "lr_decay.time"],
    // Lion
    &["momentum"],
    // RMSProp
    &[
        "centered.avg",
        "centered.grad_avg",
        "momentum.buf",
        "square_avg.square_avg",
    ],
    // Adan
    &[
        "momentum.exp_avg",
        "momentum.exp_avg_diff",
        "momentum.exp_avg_sq",
        "momentum.neg_pre_grad",
        "momentum.time",
    ],
];

/// Whether `blank`, an optimizer without state, gives the same result if the parameter `name` is updated in separate
/// flat slices. The slices' optimizer state is joined and split by saving and loading it, so burn must also load state
/// in the parameter's `dtype`.
pub(crate) fn is_elementwise(
    blank: &ModuleOptimizer,
    name: ParamName<'_>,
    ndim: usize,
    dtype: DType,
) -> bool {
    let test = || {
        loaded_type() == dtype
            && has_known_state(blank, name, ndim)
            && steps_alike_in_halves(blank, name, ndim)
    };
    catch(test) == Ok(true)
}

/// Describes, as text, the weights after a few steps of the optimizer `blank` on a tiny parameter with `ndim`
/// dimensions. The text is a fingerprint: another update rule, or other settings, give other weights.
pub(crate) fn trial_steps(blank: &ModuleOptimizer, name: ParamName<'_>, ndim: usize) -> String {
    let (device, mut optimizer) = (crate::compat::host().unwrap_or_default(), blank.clone());
    let step = |value, grad: [f32; 4]| {
        let grad = Flat::from_floats(grad, &device);
        step_parameter(&mut optimizer, 1.0, name, &two_rows(ndim, 2), value, grad)
    };
    let start = Flat::from_floats([1.0, -20.0, 0.3, 2.0], &device);
    let grads = [
        [3.0, 1e-7, -1.0, 2.0],
        [-0.2, 4e-7, 0.5, 1.0],
        [0.5, -1e-7, 0.1, 2.0],
    ];
    match catch(|| grads.into_iter().fold(start, step).into_data()) {
        Ok(end) => format!("end at {:.4?}", Vec::from_iter(end.iter::<f64>())),
        Err(_) => "fail".to_owned(),
    }
}

/// Returns a shape with `ndim` dimensions that holds two rows of `len` elements.
fn two_rows(ndim: usize, len: usize) -> Shape {
    let mut dims = vec![1; ndim];
    dims[0] = 2;
    dims[ndim - 1] *= len;
    dims.into()
}

fn has_known_state(blank: &ModuleOptimizer, name: ParamName<'_>, ndim: usize) -> bool {
    let all = RULES.concat().into_iter().sorted().dedup().collect_vec();
    let kept = SavedState::with_fields(name, ndim, &all).as_loaded_by(blank);
    let Some(fields) = kept.ok().and_then(|kept| kept.fields_of(name.id)) else {
        return false;
    };
    // Muon, which is not element-wise, has the same single field as SGD. Only Muon requires that field.
    RULES.iter().any(|rule| *rule == fields)
        && (fields != SGD || !SavedState::needs_fields(blank, name, ndim))
}

fn steps_alike_in_halves(blank: &ModuleOptimizer, name: ParamName<'_>, ndim: usize) -> bool {
    let device = crate::compat::host().unwrap_or_default();
    let start = Flat::from_floats([0.3, -0.7, 1.1, 0.2, -0.4, 0.9, 0.5, -1.3], &device);
    // The gradients of the tensor's second half are large enough to trigger any clipping.
    let sizes = Flat::from_floats([1.0, 2.0, 0.5, 3.0, 1e15, 2e15, 3e15, 1e14], &device);
    let grads = [1.0, -0.3, 0.6].map(|shift| (start.clone() + shift) * sizes.clone());
    let train = |first: usize, shape: Shape| {
        let mut optimizer = blank.clone();
        let part = |all: &Flat| all.clone().narrow(0, first, shape.num_elements());
        grads.iter().fold(part(&start), |value, grad| {
            step_parameter(&mut optimizer, 0.1, name, &shape, value, part(grad))
        })
    };
    let whole = train(0, two_rows(ndim, 4));
    let halves = Tensor::cat([0, 4].map(|first| train(first, [4].into())).into(), 0);
    whole.all_close(halves, Some(1e-5), Some(1e-7))
}

#[cfg(all(test, feature = "flex"))]
mod tests {
    use burn::grad_clipping::GradientClipping;
    use burn::module::{ParamGroup, ParamId};
    use burn::optim::*;

    use super::*;

    #[test]
    fn burns_rules_are_told_apart() {
        let is_cut = |optimizer: &ModuleOptimizer, id| {
            let verdicts = [1, 2, 4].map(|ndim| {
                is_elementwise(optimizer, ParamName { id, path: "w" }, ndim, DType::F32)
            });
            assert!(verdicts == [true; 3] || verdicts == [false; 3]);
            verdicts[0]
        };
        let (id, adam) = (ParamId::new(), || AdamConfig::new().init());
        let momentum = Some(momentum::MomentumConfig::new());
        for optimizer in [
            adam(),
            adam().with_grad_clipping(GradientClipping::Value(0.1)),
            AdamWConfig::new().with_amsgrad(true).init(),
            SgdConfig::new().init(),
            SgdConfig::new().with_momentum(momentum).init(),
            AdaGradConfig::new().init(),
            LionConfig::new().init(),
            RmsPropConfig::new().init(),
            AdanConfig::new().init(),
        ] {
            assert!(is_cut(&optimizer, id));
        }
        let group = ParamGroup::from_ids(vec![id]);
        let clipped = Some(GradientClipping::Norm(1e6));
        let grouped = adam().with_group(group, AdamConfig::new().build(), clipped);
        assert!(is_cut(&grouped, ParamId::new()));
        for optimizer in [
            grouped,
            adam().with_grad_clipping(GradientClipping::Norm(1.0)),
            MuonConfig::new().init(),
            LambConfig::new().init(),
            AdafactorConfig::new().init(),
        ] {
            assert!(!is_cut(&optimizer, id));
        }
        assert!(!is_elementwise(
            &adam(),
            ParamName { id, path: "w" },
            2,
            DType::F64
        ));
    }
}
