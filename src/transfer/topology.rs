//! The distinct devices of a call, and the routes between them.

use burn::tensor::Device;

use crate::devices::Class;

/// The index of the module's own device among the stops.
pub(crate) const HOME: usize = 0;

/// The home and the replicas' devices, each once. These are the *stops* of a route.
#[derive(Debug)]
pub(crate) struct Topology {
    pub(crate) stops: Vec<Device>,
    pub(crate) classes: Vec<Class>,
    /// The stop of each replica.
    pub(crate) stop_of: Vec<usize>,
}

impl Topology {
    pub(crate) fn new(home: &Device, replicas: &[Device]) -> Self {
        let mut stops = vec![home.clone().without_autodiff()];
        let stop_of = replicas
            .iter()
            .map(|device| {
                let known = stops.iter().position(|stop| stop == device);
                known.unwrap_or_else(|| {
                    stops.push(device.clone().without_autodiff());
                    stops.len() - 1
                })
            })
            .collect();
        let classes = stops.iter().map(Class::of).collect();
        Self {
            stops,
            classes,
            stop_of,
        }
    }

    pub(crate) fn home(&self) -> &Device {
        &self.stops[HOME]
    }

    pub(crate) fn replicas_at(&self, stop: usize) -> Vec<usize> {
        let replicas = 0..self.stop_of.len();
        replicas.filter(|&r| self.stop_of[r] == stop).collect()
    }

    /// The hops `(from, to)` that take a value from the home to each wanted stop, ending at `last`.
    /// Walked backwards, they bring a sum home.
    pub(crate) fn route(&self, last: usize, wanted: impl Fn(usize) -> bool) -> Vec<(usize, usize)> {
        route(&self.classes, last, wanted)
    }
}

/// A chain, in which no stop receives or sends a value more than once, however many stops there
/// are. Buckets end at different stops, so devices with their own queues work on several at once.
fn route(classes: &[Class], last: usize, wanted: impl Fn(usize) -> bool) -> Vec<(usize, usize)> {
    let away = (last + 1..classes.len()).chain(HOME + 1..=last);
    let away = away.filter(|&stop| wanted(stop));
    // The home can serve two servers itself within the same bound on traffic. Then neither
    // depends on the other's health, nor needs to reach it.
    let is_remote: Vec<_> = classes.iter().map(|&c| c == Class::Remote).collect();
    if is_remote == [false, true, true] {
        return away.map(|stop| (HOME, stop)).collect();
    }
    let mut previous = HOME;
    away.map(|stop| (std::mem::replace(&mut previous, stop), stop))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_reaches_every_stop_and_touches_none_more_than_twice() {
        for stops in 1..=17 {
            for last in 0..stops {
                let mut touches = vec![0; stops];
                let mut reached = vec![HOME];
                for (from, to) in route(&vec![Class::Gpu; stops], last, |_| true) {
                    assert!(reached.contains(&from) && !reached.contains(&to));
                    reached.push(to);
                    touches[from] += 1;
                    touches[to] += 1;
                }
                assert_eq!(reached.len(), stops);
                assert!(touches.iter().all(|&count| count <= 2));
                assert!(touches[HOME] <= 1 && touches[last] <= 1);
            }
        }
    }

    #[test]
    fn a_route_passes_by_the_stops_that_are_not_wanted() {
        assert_eq!(route(&[Class::Gpu; 4], 3, |s| s != 2), [(0, 1), (1, 3)]);
    }
}
