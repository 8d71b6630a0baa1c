//! A checkpoint's task, such as language modelling or classification. It is read from the class
//! name in the config's `architectures`.

/// What a model makes of its last hidden state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Task {
    /// Nothing: the hidden state is the result.
    Features,
    NextToken,
    SequenceClassification,
    TokenClassification,
    QuestionAnswering,
}

/// The families whose heads transformers builds alike.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Lineage {
    Bert,
    Deberta,
    DistilBert,
    Gpt2,
    Llama,
    Roberta,
}

impl Lineage {
    pub fn is_decoder(self) -> bool {
        matches!(self, Lineage::Gpt2 | Lineage::Llama)
    }
}

/// How the name of each supported class ends, after the name of its family.
const ENDINGS: [(&str, Task); 4] = [
    ("Model", Task::Features),
    ("ForSequenceClassification", Task::SequenceClassification),
    ("ForTokenClassification", Task::TokenClassification),
    ("ForQuestionAnswering", Task::QuestionAnswering),
];
/// Those of language models.
const LANGUAGE_ENDINGS: [&str; 3] = ["ForCausalLM", "LMHeadModel", "ForConditionalGeneration"];
/// Encoders are published with the heads that pretrained them, and are used without those.
const PRETRAINING_ENDINGS: [&str; 2] = ["ForMaskedLM", "ForPreTraining"];

impl Task {
    /// The task of `classes`, in a family whose classes begin with one of `stems`.
    pub fn of(classes: &[String], stems: &[&str], lineage: Lineage) -> Result<Task, String> {
        let (usual, usual_endings) = match lineage.is_decoder() {
            true => (Task::NextToken, &LANGUAGE_ENDINGS[..]),
            false => (Task::Features, &PRETRAINING_ENDINGS[..]),
        };
        let task_of = |class: &String| {
            // Models that were converted from another family often keep its name.
            if usual_endings.iter().any(|ending| class.ends_with(ending)) {
                return Ok(usual);
            }
            for (ending, task) in ENDINGS {
                if class.strip_suffix(ending).is_some_and(|stem| stems.contains(&stem)) {
                    return Ok(task);
                }
            }
            let endings = ENDINGS.iter().map(|(ending, _)| ending).chain(&usual_endings[..1]);
            let known = Vec::from_iter(endings.map(|ending| format!("{}{ending}", stems[0])));
            Err(format!(
                "the head of {class:?} in `architectures` is not supported, only {known:?}"
            ))
        };
        let mut tasks = classes.iter().map(task_of).collect::<Result<Vec<_>, _>>()?;
        tasks.dedup();
        match tasks[..] {
            [] => Ok(usual),
            [task] => Ok(task),
            _ => Err(format!("`architectures` names different heads: {classes:?}")),
        }
    }
}
