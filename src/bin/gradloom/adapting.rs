//! `--lora`.

use crate::Outcome;
use clap::Args;
use gradloom::adapters::SavedAdapter;
use gradloom::models::Model;
use std::path::PathBuf;

#[derive(Args)]
pub struct Adaptation {
    /// A LoRA adapter for the checkpoint: a folder that PEFT or Gradloom saved, or a hub id
    #[arg(long, value_name = "ADAPTER")]
    lora: Option<PathBuf>,
}

impl Adaptation {
    /// The adapter, if one is named. A path that exists wins over a hub id of the same spelling.
    pub fn open(&self) -> Outcome<Option<SavedAdapter>> {
        let Some(path) = &self.lora else { return Ok(None) };
        Ok(Some(match path.to_str() {
            _ if path.is_dir() => SavedAdapter::open(path)?,
            #[cfg(feature = "hub")]
            Some(id) if gradloom::models::Repository::is_id(id) && !path.exists() => {
                SavedAdapter::from_hub(id)?
            }
            _ => {
                let path = path.display();
                return Err(
                    format!("{path}: this is neither an adapter's folder nor a hub id").into()
                );
            }
        }))
    }

    pub fn apply(&self, model: Model) -> Outcome<Model> {
        Ok(match self.open()? {
            Some(saved) => model.with_adapter(&saved)?,
            None => model,
        })
    }
}
