//! Wrong usage, and where output goes.

use super::{Folder, exits_with};

#[test]
fn wrong_usage_exits_with_two_and_names_the_mistake() {
    let folder = Folder::with_model();
    let mistakes = [
        ("", "Usage"),
        ("run model --input in", "--output"),
        ("grad model --input in --output out", "--wrt"),
        ("explain model --numerics sloppy", "`sloppy` is not exact"),
        ("explain model --numerics nan", "finite tolerance"),
        ("explain model --backend tpu", "tpu"),
        ("explain model --threads 0", "--threads"),
        ("explain model --dim batch", "NAME=N"),
        ("explain model --dim batch=-1", "not a length"),
        ("explain model --dim batch=1 --input in", "cannot be used with"),
        ("explain model --chain tpu", "the links are gpu"),
        ("explain model --threshold reference", "LINK=FLOPS"),
        ("explain model --threshold reference=nan", "not a number of flops"),
        ("explain model --adapter 0 --backend cpu", "--adapter picks a GPU"),
        ("emit model --chain reference", "open no device"),
        ("emit model --target subgroups --limits webgpu", "open no device"),
        ("emit model --weights out", "goes with --format stablehlo"),
        ("emit model --format stablehlo --numerics exact", "cannot be exact"),
        ("emit model --backend cpu", "plan for a GPU"),
        ("run model --input in --output out --target webgpu", "nothing can run on it"),
        ("check --input in", "MODEL"),
        ("embed model", "<TEXT>"),
        ("embed model a --file in", "cannot be used with"),
        ("classify model a --pairs --query b", "cannot be used with"),
        ("bench gemm", "gemm_f32_4096"),
        ("bench copy --train", "go with a MODEL"),
        ("bench copy model", "timed alone"),
    ];
    for (line, cause) in mistakes {
        folder.fails(line, 2, cause);
    }
}

/// A pipe whose reader has left.
fn closed_pipe() -> std::io::PipeWriter {
    std::io::pipe().unwrap().1
}

#[test]
fn a_reader_that_leaves_early_is_no_failure() {
    for line in ["emit model", "--help"] {
        assert!(
            exits_with(0, Folder::with_model().command(line).stdout(closed_pipe()))
                .stderr
                .is_empty()
        );
    }
}

#[test]
fn a_closed_stderr_changes_no_result_and_no_exit_status() {
    let folder = super::generating::writer();
    let run = |code, line| exits_with(code, folder.command(line).stderr(closed_pipe())).stdout;
    assert_eq!(run(0, "generate . --prompt aaaaaaaaa --backend cpu"), b" b\n");
    assert_eq!(
        run(0, "explain . --backend cpu"),
        folder.succeeds("explain . --backend cpu").as_bytes()
    );
    run(1, "explain missing.gradloom");
    run(2, "explain");
    run(2, "emit . --backend cpu");
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_stdout_is_a_failure_even_if_stderr_is_full_too() {
    let folder = super::generating::writer();
    let full = || std::fs::File::options().write(true).open("/dev/full").unwrap();
    for line in
        ["--help", "--version", "explain . --backend cpu", "generate . --prompt a --backend cpu"]
    {
        let message = exits_with(1, folder.command(line).stdout(full())).stderr;
        assert!(String::from_utf8(message).unwrap().contains("cannot write to stdout"));
        exits_with(1, folder.command(line).stdout(full()).stderr(full()));
    }
}

#[test]
fn the_commands_and_their_flags_are_stable() {
    let folder = Folder::new();
    let overview = folder.succeeds("--help");
    let listed = overview
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .take_while(|line| !line.is_empty());
    let commands = listed
        .filter_map(|line| line.split_whitespace().next())
        .filter(|&command| command != "help");
    // The options that all commands share are shown once.
    let common = Vec::from_iter(overview.split("\n\n"));
    let own = |command: &str| {
        let help = folder.succeeds(&format!("{command} --help"));
        let paragraphs =
            Vec::from_iter(help.split("\n\n").filter(|paragraph| !common.contains(paragraph)));
        format!("\n# {command}\n\n{}\n", paragraphs.join("\n\n"))
    };
    insta::with_settings!({
        snapshot_path => "../../snapshots",
        prepend_module_to_snapshot => false,
        omit_expression => true,
    }, {
        let commands = String::from_iter(commands.map(own));
        insta::assert_snapshot!("help", format!("{overview}{commands}"));
    });
}
