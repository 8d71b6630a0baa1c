use super::ladder::{Case, Roofline, SHORTEST};
use super::probe::Work;
use super::report::{Row, lists};
use super::timer::{Climb, Reading, extrapolate};

const GPU: Roofline = Roofline { bytes_per_second: 3e12, flops_per_second: 1e14, floor: 25e-6 };
const CPU: Roofline = Roofline { bytes_per_second: 1e10, flops_per_second: 1e11, floor: 1e-6 };

fn case(name: &str) -> Case {
    Case::all().unwrap().into_iter().find(|case| case.to_string() == name).unwrap()
}

fn reading(least: f64, seconds: f64, memory: f64) -> Reading {
    let distance = seconds / least;
    Reading { length: 8, seconds, least, distance, memory, kernels: 1, host_kernels: 0 }
}

#[test]
fn work_comes_from_the_mathematics() {
    let work = |name| case(name).at(100).unwrap().unwrap().traced.work;
    let matrix = 4 * 100 * 100;
    assert_eq!(work("matmul 1xNxNxN"), Work { flops: 2e6, traffic: 3 * matrix, held: 3 * matrix });
    assert_eq!(
        work("matmul 1xNxNxN grad"),
        Work { flops: 4e6, traffic: 3 * matrix, held: 5 * matrix }
    );
    let (ids, picked, table) = (4 * 16, 4 * 16 * 32, 4 * 100 * 32);
    assert_eq!(
        work("embedding Nx32x16"),
        Work { flops: 0.0, traffic: ids + 2 * picked, held: ids + picked + table }
    );
    assert_eq!(work("conv_depthwise_7x7 1x32xNxN").flops, 2.0 * 32e4 * 49.0);
}

#[test]
fn every_case_has_growing_sizes_that_suit_the_device() {
    for case in Case::all().unwrap() {
        let sizes = case.sizes(&GPU).unwrap();
        assert!(sizes.len() >= 2 && sizes[0].length >= SHORTEST, "{case}");
        assert!(sizes.is_sorted_by(|a, b| a.traced.work.held < b.traced.work.held), "{case}");
    }
    let lengths = |roofline| {
        Vec::from_iter(case("add NxN").sizes(roofline).unwrap().iter().map(|size| size.length))
    };
    assert_eq!(lengths(&GPU), [256, 1024, 4096]);
    assert_eq!(lengths(&CPU), [64, 256, 1024]);
}

#[test]
fn a_time_is_extrapolated_as_it_has_grown() {
    let next = |readings: &[Reading]| extrapolate(readings, 100.0, 0.0).map(f64::round);
    assert_eq!(next(&[]), None);
    assert_eq!(next(&[reading(10.0, 20.0, 1.0)]), Some(2000.0));
    assert_eq!(next(&[reading(1.0, 2.0, 1.0), reading(10.0, 20.0, 1.0)]), Some(200.0));
    assert_eq!(next(&[reading(1.0, 2.0, 1.0), reading(10.0, 200.0, 1.0)]), Some(20000.0));
}

#[test]
fn each_list_names_the_cases_with_its_fault() {
    let row = |name: &str, seconds, memory| Row {
        name: name.into(),
        climb: Climb {
            readings: vec![reading(1.0, 2.0, 1.0), reading(8.0, seconds, memory)],
            stop: None,
        },
    };
    let report = lists(&[row("sound", 16.0, 1.0), row("slow", 128.0, 1.0), row("big", 17.0, 8.0)]);
    let names = |list: &str| {
        let firsts = list.lines().filter_map(|line| line.split_whitespace().next());
        Vec::from_iter(firsts.filter(|word| ["sound", "slow", "big"].contains(word))).join(" ")
    };
    assert_eq!(
        Vec::from_iter(report.split("\n\n").map(names)),
        ["slow big sound", "slow", "big", "big"]
    );
}
