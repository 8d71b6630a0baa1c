//! Chat templates, which are written in Jinja as transformers sets it up.

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind, Value, context};
use serde_json::Value as Json;
use std::collections::BTreeMap;

/// The text of a special token, which older files wrap in an object.
pub(super) fn spelling(token: &Json) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

/// The template in a tokenizer's settings, which may have several by name.
pub(super) fn template(settings: &Json) -> Option<&str> {
    match &settings["chat_template"] {
        Json::Array(several) => several.iter().find(|one| one["name"] == "default")?["template"].as_str(),
        only => only.as_str(),
    }
}

pub(super) fn render<'m>(
    template: &str,
    settings: &Json,
    messages: impl IntoIterator<Item = (&'m str, &'m str)>,
) -> Result<String, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |cause: String| {
        Err::<Value, _>(Error::new(ErrorKind::InvalidOperation, cause))
    });

    let messages = messages.into_iter().map(|(role, content)| context! { role, content });
    let mut variables = BTreeMap::from([
        ("messages", Value::from_iter(messages)),
        ("add_generation_prompt", Value::from(true)),
        ("tools", Value::from(())),
        ("documents", Value::from(())),
    ]);
    let tokens = settings.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token"));
    variables.extend(tokens.filter_map(|(name, token)| Some((&**name, Value::from(spelling(token)?)))));
    // Jinja reads every line ending as a line feed, which matters after a checkout on Windows.
    let mut template = template.replace("\r\n", "\n");
    // transformers' own tag only marks the assistant's part for training.
    for open in ["{%", "{%-"] {
        template = template.replace(&format!("{open} generation "), &format!("{open} if true "));
        template = template.replace(&format!("{open} endgeneration "), &format!("{open} endif "));
    }
    jinja.render_str(&template, Value::from(variables))
}
