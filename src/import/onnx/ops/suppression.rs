//! `NonMaxSuppression`, on the host.
//!
//! For each image and class it goes through the boxes by descending score, and keeps each one that
//! overlaps no kept box by more than a threshold.

use super::selections::{ascending, integers};
use super::{Node, Outcome};
use crate::DType::{F32, I64};
use crate::Value;
use crate::trace::require;
use gradloom_ir::{Array, Scalar};

/// The optional inputs, which follow the boxes and the scores.
const SETTINGS: [(usize, &str, crate::DType); 3] = [
    (2, "max_output_boxes_per_class", I64),
    (3, "iou_threshold", F32),
    (4, "score_threshold", F32),
];

pub fn suppress<'t>(
    n: &Node<'_, 't>,
    boxes: Value<'t>,
    scores: Value<'t>,
) -> Outcome<Vec<Value<'t>>> {
    require!(boxes.dtype() == F32 && scores.dtype() == F32, "the boxes and scores must be f32");
    let [images, _, count] = scores.shape()[..] else {
        return Err("the scores must have the axes [images, classes, boxes]".into());
    };
    require!(boxes.shape() == [images, count, 4], "the boxes must be [{images}, {count}, 4]");
    let is_centred = match n.or("center_point_box", 0i64)? {
        0 => false,
        1 => true,
        other => return Err(format!("center_point_box must be 0 or 1, not {other}")),
    };
    let mut operands = vec![0, 1];
    for (position, name, dtype) in SETTINGS {
        if let Some(setting) = n.optional(position) {
            let is_number = setting.dtype() == dtype && setting.ty().elements() == 1;
            require!(is_number, "the {name} must be a single {dtype}");
            operands.push(position);
        }
    }
    let given = operands.clone();
    n.search(&operands, move |arrays| {
        let [most, overlap, score] = SETTINGS.map(|(position, ..)| {
            given.iter().position(|&own| own == position).map(|at| arrays[at].get(0))
        });
        let rule = Rule {
            is_centred,
            most: most.map_or(0, Scalar::to_i64),
            iou_threshold: overlap.map_or(0.0, |threshold| threshold.to_f64() as f32),
            score_threshold: score.map(Scalar::to_f64),
        };
        require!(
            (0.0..=1.0).contains(&rule.iou_threshold),
            "the iou_threshold is outside 0 to 1: found {}",
            rule.iou_threshold
        );
        Ok(vec![rule.select(&arrays[0], &arrays[1])])
    })
}

struct Rule {
    /// Whether a box is its centre and its size, and not two opposite corners.
    is_centred: bool,
    /// The most boxes to keep for one class of one image.
    most: i64,
    iou_threshold: f32,
    /// A box must score more than this.
    score_threshold: Option<f64>,
}

impl Rule {
    /// A row of the image, the class and the box, for each box that is kept.
    fn select(&self, boxes: &Array, scores: &Array) -> Array {
        let classes = scores.ty().shape[1];
        let count = scores.ty().shape[2];
        let (numbers, _) = boxes.view::<f32>().as_chunks();
        let boxes = Vec::from_iter(numbers.iter().map(|&four| Bounds::new(four, self.is_centred)));
        let mut rows = Vec::new();
        for list in 0..scores.ty().elements().checked_div(count).unwrap_or(0) {
            let image = list / classes;
            let score = |number: usize| scores.get(list * count + number);
            let kept = self.keep(&boxes[image * count..][..count], score);
            rows.extend(kept.into_iter().map(|number| [image, list % classes, number]));
        }
        integers(&[rows.len(), 3], rows.into_iter().flatten())
    }

    /// The numbers of the boxes that one class keeps. Of equal scores, the first box wins.
    fn keep(&self, boxes: &[Bounds], score: impl Fn(usize) -> Scalar) -> Vec<usize> {
        let passes = |&number: &usize| {
            self.score_threshold.is_none_or(|threshold| score(number).to_f64() > threshold)
        };
        let mut candidates = Vec::from_iter((0..boxes.len()).filter(passes));
        candidates.sort_by(|&a, &b| ascending(score(b), score(a)));
        let mut kept: Vec<usize> = Vec::new();
        for candidate in candidates {
            if kept.len() as i64 >= self.most {
                break;
            }
            let hides = |&other: &usize| boxes[other].iou(&boxes[candidate]) > self.iou_threshold;
            if !kept.iter().any(hides) {
                kept.push(candidate);
            }
        }
        kept
    }
}

/// A box, as its least and greatest coordinate along each of its two axes.
struct Bounds {
    low: [f32; 2],
    high: [f32; 2],
}

impl Bounds {
    fn new([a, b, c, d]: [f32; 4], is_centred: bool) -> Bounds {
        if is_centred {
            Bounds { low: [a - c / 2.0, b - d / 2.0], high: [a + c / 2.0, b + d / 2.0] }
        } else {
            Bounds { low: [a.min(c), b.min(d)], high: [a.max(c), b.max(d)] }
        }
    }

    fn area(&self) -> f32 {
        let side = |axis: usize| (self.high[axis] - self.low[axis]).max(0.0);
        side(0) * side(1)
    }

    /// The area of the intersection over that of the union. It is computed in f32, like the
    /// threshold, so that a ratio which equals that does not exceed it.
    fn iou(&self, other: &Bounds) -> f32 {
        let low = [0, 1].map(|axis| self.low[axis].max(other.low[axis]));
        let high = [0, 1].map(|axis| self.high[axis].min(other.high[axis]));
        let shared = Bounds { low, high }.area();
        if shared > 0.0 { shared / (self.area() + other.area() - shared) } else { 0.0 }
    }
}
