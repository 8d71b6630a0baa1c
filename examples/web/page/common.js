// What the tabs share.

/** Strings among `children` become text, never markup. */
export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

/** Shows a line under a tab's form. */
export function tell(section, textContent, className = "") {
  Object.assign(section.querySelector("output"), { textContent, className });
}

/**
 * Runs `job` when a tab's form is sent. It gets the form's fields, a function to report progress,
 * and a signal that aborts when the run is over. It returns its verdict.
 */
export function onSubmit(section, job) {
  const form = section.querySelector("form");
  form.querySelector("fieldset").disabled = false;
  form.onsubmit = async (event) => {
    event.preventDefault();
    const run = new AbortController();
    const say = (text) => run.signal.aborted || tell(section, text);
    lock({ label: `Stop the ${section.id}`, stop: () => run.abort() });
    say("Starting…");
    try {
      tell(section, await job(form.elements, say, run.signal), "passed");
    } catch (error) {
      if (run.signal.aborted) tell(section, "Stopped.", "stopped");
      else tell(section, error.message, "failed");
    }
    // A job that failed may have left workers running.
    run.abort();
    lock(null);
  };
}

/** Jobs would disturb each other's times, so during a run every tab offers only to stop it. */
function lock(run) {
  for (const fieldset of document.querySelectorAll("fieldset")) fieldset.disabled = !!run;
  for (const button of document.querySelectorAll(".stop")) {
    Object.assign(button, { hidden: !run, textContent: run?.label, onclick: run?.stop });
  }
}
