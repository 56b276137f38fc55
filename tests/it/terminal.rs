//! What differs on a terminal.

use std::{
    fs::File,
    io::{Read, Write},
    os::fd::{FromRawFd, OwnedFd},
    process::{Child, Command},
    ptr::null_mut,
};

use crate::{replies::reciting, support::*};

pub struct Terminal {
    child: Child,
    keyboard_and_screen: File,
    shown: String,
}

impl Terminal {
    pub fn running(mut command: Command) -> Self {
        let mut ends = [0; 2];
        // SAFETY: the call fills in two new descriptors, which nothing else owns.
        let [ours, theirs] = unsafe {
            assert_eq!(libc::openpty(&mut ends[0], &mut ends[1], null_mut(), null_mut(), null_mut()), 0);
            // Duplicates are not inherited by the processes of other tests.
            ends.map(|end| OwnedFd::from_raw_fd(end).try_clone().unwrap())
        };
        command.stdin(theirs.try_clone().unwrap()).stdout(theirs.try_clone().unwrap()).stderr(theirs);
        Self {
            child: command.env("TERM", "xterm").spawn().unwrap(),
            keyboard_and_screen: ours.into(),
            shown: String::new(),
        }
    }

    /// Types each text, and waits for its answer.
    pub fn exchange(&mut self, turns: &[(&str, &str)]) {
        for (typed, answer) in turns {
            self.keyboard_and_screen.write_all(typed.as_bytes()).unwrap();
            self.wait_for(answer);
        }
    }

    fn wait_for(&mut self, words: &str) {
        use std::os::fd::AsRawFd;

        while !self.shown.contains(words) {
            let mut screen =
                libc::pollfd { fd: self.keyboard_and_screen.as_raw_fd(), events: libc::POLLIN, revents: 0 };
            // SAFETY: there is one entry.
            assert_eq!(unsafe { libc::poll(&mut screen, 1, 120_000) }, 1, "no {words:?} in {:?}", self.shown);
            let mut bytes = [0; 4096];
            let count = self.keyboard_and_screen.read(&mut bytes).unwrap_or(0);
            assert!(count > 0, "no {words:?} in {:?}", self.shown);
            self.shown += &String::from_utf8_lossy(&bytes[..count]);
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

#[test]
fn control_characters_are_spelled_out_on_a_terminal_and_kept_in_a_pipe() {
    let pieces = ["\x1b]0;title\x07", "\u{9b}2J", "a\rb\tc", "the end"];
    let model = reciting(pieces);
    assert_eq!(run(model.path(), &["-p", "Hi"]).finish().succeeded().stdout, pieces.concat() + "\n");
    for flags in [&["-p", "Hi"][..], &["-p", "Hi", "--json"]] {
        let mut terminal = Terminal::running(run(model.path(), flags));
        terminal.wait_for("the end");
        assert!(terminal.shown.contains("\\u001b]0;title\\u0007") && terminal.shown.contains("\\u009b2J"));
        assert!(!terminal.shown.contains(['\x07', '\u{9b}']) && !terminal.shown.contains("a\rb"));
    }
    let refused = run(model.path(), &["-f", "\x1b[2Jno such file"]).finish();
    refused.assert_refused(1, &["\\u001b[2Jno such file"]);
}

#[test]
fn no_pasted_line_is_lost() {
    let mut chat = sluice(&["chat", "-n", "1"]);
    chat.arg(fixture(SMALL));
    let mut terminal = Terminal::running(chat);
    terminal.wait_for("> ");
    terminal.keyboard_and_screen.write_all(b"/system Be brief.\r/clear\r/stats\r").unwrap();
    for words in ["the system message is set", "the conversation is forgotten", "there is no answer yet"] {
        terminal.wait_for(words);
    }
}

#[test]
fn a_run_dims_the_thinking_on_a_terminal() {
    let mut command = run(&test_data("scripted"), &["-p", "Hi"]);
    command.env_remove("NO_COLOR");
    Terminal::running(command).exchange(&[("", "\x1b[2mLet me\x1b[0m"), ("", "\x1b[0mIt is 3 metres.")]);
}
