//! What runs allocate. Each test measures a process of its own, as the allocator sees every thread.

use super::{cpu, eager, function, gpu, named, normal};
use gradloom::DType::{F32, F64};
use gradloom::{Attention, Conv, Function, Graph, Numerics, Parameter, Pool, Tensor, grad};
use std::alloc::{GlobalAlloc, Layout, System};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicUsize};

/// Set in the process that a test has to itself.
const ALONE: &str = "GRADLOOM_TEST_ALONE";

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;
static IS_COUNTING: AtomicBool = AtomicBool::new(false);
static HELD: AtomicIsize = AtomicIsize::new(0);
static MOST_HELD: AtomicIsize = AtomicIsize::new(0);
static CALLS: AtomicUsize = AtomicUsize::new(0);
static LARGEST: AtomicUsize = AtomicUsize::new(0);

fn count(layout: Layout, sign: isize) {
    if IS_COUNTING.load(Relaxed) {
        let change = sign * layout.size() as isize;
        MOST_HELD.fetch_max(HELD.fetch_add(change, Relaxed) + change, Relaxed);
        CALLS.fetch_add(1, Relaxed);
        LARGEST.fetch_max(layout.size(), Relaxed);
    }
}

// SAFETY: each call goes to the system's allocator as it came.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout, 1);
        // SAFETY: the caller's promises are those that it needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout, 1);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(layout, -1);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Runs the calling test again in a process of its own, and `body` there.
fn alone(body: impl FnOnce()) {
    static IS_ALONE: LazyLock<bool> = LazyLock::new(|| std::env::var_os(ALONE).is_some());
    if *IS_ALONE {
        return body();
    }
    let (program, test) =
        (std::env::current_exe().unwrap(), std::thread::current().name().unwrap().to_string());
    let output = Command::new(program).args(["--exact", &test]).env(ALONE, "1").output().unwrap();
    let log = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && log.contains("1 passed"), "{log}");
}

/// How many more bytes are held after `work`, and the most that it allocated at once.
fn measure(work: impl FnOnce()) -> (isize, usize) {
    HELD.store(0, Relaxed);
    MOST_HELD.store(0, Relaxed);
    LARGEST.store(0, Relaxed);
    IS_COUNTING.store(true, Relaxed);
    work();
    IS_COUNTING.store(false, Relaxed);
    (HELD.load(Relaxed), LARGEST.load(Relaxed))
}

/// A training step on a square batch, with a part that no GPU can take.
fn step(side: usize) -> Graph {
    let weight = Parameter::new("weight", Tensor::normal([side; 2], 0.1, 0).unwrap());
    function([&[side, side]], |[x]| {
        let (t, own) = (x.tracer(), x.tracer().parameter(&weight));
        let y = x.matmul(own).softmax(1);
        t.update(&weight, own - grad((y * x).sum(..), own) * 0.01);
        (y.cast(F64) * 2.0).cast(F32)
    })
}

#[test]
fn a_warm_run_on_the_cpu_allocates_no_tensor() {
    alone(|| {
        for numerics in [Numerics::default(), Numerics::Exact] {
            let (graph, device) = (step(256), cpu().threads(2).open().unwrap());
            let (program, inputs) = (graph.compile(&device, numerics).unwrap(), normal(&graph));
            // As in a loop that keeps each result until it has the next.
            let mut last = None;
            let mut run = |count| {
                (0..count).for_each(|_| last = Some(program.run(named(&graph, &inputs)).unwrap()))
            };
            run(3);
            let (_, largest) = measure(|| run(10));
            assert!(
                largest < 4096,
                "{largest} bytes at once, where a tensor has {}",
                256 * 256 * 4
            );
        }
    });
}

#[test]
fn peak_bytes_is_what_a_run_on_the_cpu_allocates() {
    /// A run's own lists, and the pool's queues.
    const BOOKKEEPING: usize = 32 << 10;
    alone(|| {
        let graphs = [
            function([&[1, 1, 512, 512]], |[x]| {
                grad(x.max_pool(Pool::new([3, 3]).stride([1]).padding([1])).sum(..), x)
            }),
            function([&[2, 32, 40, 40], &[48, 32, 3, 3]], |[x, filters]| {
                x.conv(filters, Conv::new().padding([1]))
            }),
            function([&[2, 500, 16]], |[x]| x.attention(x, x, Attention::new().causal())),
        ];
        for (graph, threads) in graphs.iter().flat_map(|graph| [(graph, 1), (graph, 3)]) {
            let device = cpu().threads(threads).open().unwrap();
            let program = graph.compile(&device, Numerics::default()).unwrap();
            let inputs = normal(graph);
            let given: usize = inputs.iter().map(|input| input.to_bytes().unwrap().len()).sum();
            measure(|| drop(program.run(named(graph, &inputs)).unwrap()));
            let held = given + MOST_HELD.load(Relaxed) as usize;
            let planned = program.plan().peak_bytes();
            assert!(held.abs_diff(planned) < BOOKKEEPING, "{held} bytes, and {planned} planned");
        }
    });
}

#[test]
fn only_the_prepared_values_that_a_run_reads_stay_in_memory() {
    const SIDE: usize = 256;
    const MATRIX: usize = 4 * SIDE * SIDE;
    alone(|| {
        let weight = Parameter::new("weight", Tensor::normal([SIDE; 2], 0.1, 0).unwrap());
        let graph = function([&[1, SIDE]], |[x]| {
            let own = x.tracer().parameter(&weight);
            x.matmul(own.matmul(own).matmul(own).matmul(own))
        });
        let (device, inputs) = (cpu().threads(1).open().unwrap(), normal(&graph));
        let program = graph.compile(&device, Numerics::default()).unwrap();
        let (held, _) = measure(|| drop(program.run(named(&graph, &inputs)).unwrap()));
        let most = MATRIX + MOST_HELD.load(Relaxed) as usize;
        assert!((MATRIX..MATRIX * 3 / 2).contains(&(held as usize)), "{held} bytes");
        let planned = program.plan().peak_bytes();
        assert!(most.abs_diff(planned) < MATRIX / 2, "{most} bytes, and {planned} planned");
        let (change, _) = measure(|| drop(program));
        assert!(change <= -(MATRIX as isize), "{change} bytes");
    });
}

/// A run allocates its list of results, so what must not add anything is more kernels.
#[test]
fn warm_cpu_kernels_allocate_nothing() {
    alone(|| {
        let calls = |layers: usize, numerics| {
            let graph = function([&[2, 64, 64], &[64, 64]], |[x, w]| {
                (0..layers).fold(x, |x, _| {
                    let y = x.matmul(w).gelu().layer_norm(1e-5);
                    let y = y
                        .attention(y, x, Attention::new().causal())
                        .pad(2, 1, 0, 0.0)
                        .slice(2, ..64);
                    (y + y.sum([0, 1]).matmul(w)).take(1, x.tracer().arange(64) / 2).tanh()
                })
            });
            let (program, inputs) = (
                graph.compile(&cpu().threads(3).open().unwrap(), numerics).unwrap(),
                normal(&graph),
            );
            let run = |_| {
                measure(|| drop(program.run(named(&graph, &inputs)).unwrap()));
                CALLS.swap(0, Relaxed)
            };
            // The pool's queue takes a new block now and then.
            (0..8).map(run).min().unwrap()
        };
        for numerics in [Numerics::default(), Numerics::Exact] {
            assert_eq!(calls(6, numerics), calls(2, numerics));
        }
    });
}

#[test]
fn memory_is_flat_over_ten_thousand_runs() {
    alone(|| {
        for builder in [eager(), cpu()] {
            let (sum, device) =
                (Parameter::new("sum", Tensor::scalar(0f32)), builder.open().unwrap());
            let graph = function([&[]], |[x]| {
                let new = x.tracer().parameter(&sum) + x;
                x.tracer().update(&sum, new);
                (new * 2.0).cast(F64)
            });
            let (program, inputs) =
                (graph.compile(&device, Numerics::default()).unwrap(), normal(&graph));
            let run = |count| {
                (0..count).for_each(|_| {
                    program.run(named(&graph, &inputs)).unwrap().download().map(drop).unwrap()
                });
                device.wait().unwrap();
            };
            run(100);
            let buffers = device.counters().allocations;
            let (grown, _) = measure(|| run(10_000));
            assert!(grown < 10_000, "{grown} bytes more on {device}");
            assert_eq!(device.counters().allocations, buffers);
        }
    });
}

/// Three weights, which rewriting joins into one for each plan.
fn siblings() -> [Tensor; 3] {
    [0, 1, 2].map(|seed| Tensor::normal([256, 256], 0.1, seed).unwrap())
}

fn attending<'w>(device: &gradloom::Device, weights: &'w [Tensor; 3]) -> Function<'w> {
    Function::new(device, Numerics::default(), move |t, inputs| {
        let [query, key, value] = weights.each_ref().map(|weight| inputs.get("x").matmul(weight));
        t.output("y", query.attention(key, value, Attention::new()).sum(..));
    })
}

#[test]
fn a_function_holds_about_the_memory_of_its_largest_shape() {
    alone(|| {
        let (device, weights) = (cpu().threads(1).open().unwrap(), siblings());
        let held_after = |rows: &[usize]| {
            let function = attending(&device, &weights);
            let run = |&rows: &usize| {
                function.run([("x", &Tensor::full(F32, [rows, 256], 1.0).unwrap())]).map(drop)
            };
            measure(|| rows.iter().try_for_each(run).unwrap()).0
        };
        let largest = held_after(&[1024]);
        let all = held_after(&Vec::from_iter((1..=16).chain([3, 9]).map(|step| step * 64)));
        assert!(all < largest * 3 / 2, "{all} bytes for all shapes, and {largest} for the largest");
    });
}

#[test]
fn a_smaller_shape_takes_over_the_gpu_memory_of_a_larger_one() {
    let (device, weights) = (gpu().open().unwrap(), siblings());
    let (function, expected) =
        (attending(&device, &weights), attending(&cpu().open().unwrap(), &weights));
    let allocations = |rows: usize| {
        let x = Tensor::normal([rows, 256], 0.1, 0).unwrap();
        let before = device.counters().allocations;
        let [got, expected] = [&function, &expected]
            .map(|own| own.run([("x", &x)]).unwrap().scalar::<f32>("y").unwrap());
        assert!((got - expected).abs() < 1e-3 * expected.abs().max(1.0), "{got} is not {expected}");
        device.counters().allocations - before
    };
    let shapes = [24, 16, 8];
    assert!(shapes.map(allocations)[0] > 1);
    // Each takes over the same scratch memory, so only its output is new.
    assert_eq!(shapes.map(allocations), [1; 3]);
}

/// A function of one kernel, and how many shaders a run of it compiles.
fn doubling(
    device: &gradloom::Device,
) -> (Function<'static>, impl Fn(&Function<'_>, usize) -> u64 + use<>) {
    let function = Function::new(device, Numerics::default(), |t, inputs| {
        t.output("y", inputs.get("x") * 2.0)
    });
    let device = device.clone();
    let compilations = move |function: &Function<'_>, length: usize| {
        let before = device.counters().compilations;
        let outputs = function.run([("x", &Tensor::full(F32, [length], 1.5).unwrap())]).unwrap();
        assert_eq!(outputs.get("y").unwrap().to_vec::<f32>().unwrap(), vec![3.0; length]);
        device.counters().compilations - before
    };
    (function, compilations)
}

#[test]
fn a_function_frees_the_shaders_of_shapes_that_pass_and_keeps_those_that_take_turns() {
    // On a device that tunes, each shape has shaders of its own.
    let cache = tempfile::tempdir().unwrap();
    let tuning = gpu().tuning(std::time::Duration::from_secs(1)).cache(cache.path());
    let (function, compilations) = doubling(&tuning.open().unwrap());
    let round = |lengths: std::ops::Range<usize>| -> u64 {
        lengths
            .map(|length| compilations(&function, length) + compilations(&function, length))
            .sum()
    };
    assert_eq!(round(10..46), 36);
    // Only the last eight are still compiled.
    assert_eq!(round(10..46), 28);
    assert_eq!(round(10..46), 0);
    // Shapes that pass by do not displace them.
    assert_eq!((round(50..90), round(10..46)), (40, 0));
    // In a cycle of 76, only the 12 that have no place compile again.
    assert_eq!((round(50..90), round(10..46), round(50..90)), (40, 0, 12));
    // Once those come back sooner than others, they take their places.
    assert_eq!((round(78..90), round(78..90), round(10..11)), (4, 0, 1));
}

#[test]
fn a_program_that_is_held_or_compiled_ahead_keeps_its_shaders() {
    let (function, compilations) = doubling(&gpu().open().unwrap());
    let ahead = |length| function.program([("x", &Tensor::full(F32, [length], 0.0).unwrap())]);
    let _held = ahead(9).unwrap();
    (10..80).for_each(|length| drop(ahead(length).unwrap()));
    assert_eq!([9, 20, 10].map(|length| compilations(&function, length)), [0, 0, 1]);
}

#[test]
fn a_shape_comes_back_with_the_layouts_that_were_tuned_for_it() {
    let cache = tempfile::tempdir().unwrap();
    let budget = std::time::Duration::from_secs(600);
    let device = gpu().tuning(budget).cache(cache.path()).open().unwrap();
    let function = Function::new(&device, Numerics::default(), |t, inputs| {
        t.output("y", inputs.get("x").softmax(-1))
    });
    let run = |shape: [usize; 2]| {
        let before = device.counters().compilations;
        let outputs = function.run([("x", &Tensor::normal(shape, 1.0, 0).unwrap())]).unwrap();
        (outputs.get("y").unwrap().to_bytes().unwrap(), device.counters().compilations - before)
    };
    let (first, tried) = run([128, 1024]);
    assert!(tried > 1);
    // Without the cache, planning anew would try every layout again.
    std::fs::remove_dir_all(cache.path()).unwrap();
    (2..10).for_each(|columns| drop(run([1, columns])));
    assert!(run([128, 1024]) == (first, 1));
}
