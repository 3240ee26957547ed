//! Telling an optimizer's step from any other `Module::map`.
//!
//! A `ModuleOptimizer` reaches a module as a mapper of a private type, so only the type's name identifies it. L-BFGS
//! uses a mapper of another type in the middle of its step, which is not matched.

pub(crate) fn is_optimizer<Mapper>() -> bool {
    std::any::type_name::<Mapper>().contains("::ModuleOptimizerMapper")
}
