//! The code examples of the README and of the pages in `docs/`, as doctests.

#[doc = include_str!("../../README.md")]
struct Readme;
#[doc = include_str!("../../docs/guide.md")]
struct Guide;
#[doc = include_str!("../../docs/options.md")]
struct Options;
#[doc = include_str!("../../docs/trainer.md")]
struct Trainer;
#[doc = include_str!("../../docs/run.md")]
struct Run;
#[doc = include_str!("../../docs/serving.md")]
struct Serving;
#[doc = include_str!("../../docs/groups.md")]
struct Groups;
#[doc = include_str!("../../docs/sharded.md")]
struct Sharded;
#[doc = include_str!("../../docs/exchange.md")]
struct Exchange;
#[cfg(feature = "remote")]
#[doc = include_str!("../../docs/machines.md")]
struct Machines;
