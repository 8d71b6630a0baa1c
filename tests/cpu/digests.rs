//! Exact's pinned bits, on the reference and at every SIMD level.

use super::CPUS;
use super::pinned::{PINS, Pin};
use gradloom::Device;

#[track_caller]
fn assert_pinned(pin: &Pin) {
    let digest = |device| pollster::block_on(pin.compute(device)).unwrap();
    let reference = Device::reference();
    assert_eq!(digest(&reference), pin.digest, "{} on the reference", pin.name);
    for (name, device) in CPUS.iter() {
        assert_eq!(digest(device), pin.digest, "{} at {name}", pin.name);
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
