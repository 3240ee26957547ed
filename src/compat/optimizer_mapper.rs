//! Telling an optimizer's step from any other `Module::map`.
//!
//! A `ModuleOptimizer` reaches a module as a mapper of a private type, so only that type's name shows
//! it. L-BFGS has another, which it uses in the middle of a step.

pub(crate) fn is_optimizer<Mapper>() -> bool {
    std::any::type_name::<Mapper>().contains("::ModuleOptimizerMapper")
}
