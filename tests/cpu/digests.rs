//! Exact's pinned bits, on the reference, at every SIMD level and on the GPU.

use super::CPUS;
use super::pinned::{PINS, Pin};
use gradloom::{Backend, Device, Limits};

#[track_caller]
fn assert_pinned(pin: &Pin) {
    let digest = |device| pollster::block_on(pin.compute(device)).unwrap();
    let reference = Device::reference();
    assert_eq!(digest(&reference), pin.digest, "{} on the reference", pin.name);
    for (name, device) in CPUS.iter() {
        assert_eq!(digest(device), pin.digest, "{} at {name}", pin.name);
    }
    for limits in [Limits::Adapter, Limits::WebGpu] {
        let gpu = Device::builder().backend(Backend::Gpu).limits(limits).open().unwrap();
        assert_eq!(pollster::block_on(pin.compute(&gpu)).unwrap(), pin.digest, "on {gpu}");
    }
}

#[test]
fn a_forward_pass_is_pinned() {
    assert_pinned(&PINS[0]);
}

#[test]
fn a_gradient_is_pinned() {
    assert_pinned(&PINS[1]);
}

#[test]
fn a_hundred_training_steps_are_pinned() {
    assert_pinned(&PINS[2]);
}

#[test]
fn the_transcendental_functions_are_pinned() {
    assert_pinned(&PINS[3]);
}
