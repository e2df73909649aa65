//! How other threads reach an event loop: they leave a message, and write a byte to a pipe that it watches.
//!
//! A thread-safe function would do too, but test runners report one as an open handle for ever.

use std::collections::HashMap;
use std::io::{PipeWriter, Write};
use std::mem::take;
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::task::{Wake, Waker};

use serde_json::{Value, json};

pub struct Pipe {
    writer: PipeWriter,
    mail: Mutex<Mail>,
}

#[derive(Default)]
struct Mail {
    /// The tasks to poll again.
    woken: Vec<usize>,
    /// Warnings and questions, as JSON.
    messages: Vec<String>,
    /// The pipe holds a byte, or the event loop has read it and is about to take the mail.
    is_signalled: bool,
    /// The threads that wait for one of the application's functions.
    questions: HashMap<u32, mpsc::Sender<String>>,
    last_question: u32,
    is_closed: bool,
}

impl Pipe {
    pub fn new(writer: PipeWriter) -> Arc<Self> {
        Arc::new(Self { writer, mail: Mutex::default() })
    }

    pub fn waker(self: &Arc<Self>, task: usize) -> Waker {
        Waker::from(Arc::new(TaskWaker { pipe: Arc::clone(self), task }))
    }

    pub fn tell(&self, message: &Value) {
        self.post(|mail| mail.messages.push(message.to_string()));
    }

    /// Has the event loop call one of the application's functions, and blocks until that has answered.
    pub fn ask(&self, function: &str, arguments: &Value) -> Result<Value, String> {
        let (sender, answer) = mpsc::channel();
        self.post(|mail| {
            if !mail.is_closed {
                mail.last_question = mail.last_question.wrapping_add(1);
                mail.questions.insert(mail.last_question, sender);
                let question = json!({ "question": mail.last_question, "call": function, "arguments": arguments });
                mail.messages.push(question.to_string());
            }
        });
        let answer = answer.recv().map_err(|_| "the client is closed")?;
        let mut answer: Value = serde_json::from_str(&answer).map_err(|error| error.to_string())?;
        match answer["error"].as_str() {
            Some(error) => Err(error.into()),
            None => Ok(answer["value"].take()),
        }
    }

    pub fn answer(&self, question: u32, answer: String) {
        drop(self.lock().questions.remove(&question).map(|asker| asker.send(answer)));
    }

    pub fn take(&self) -> (Vec<usize>, Vec<String>) {
        let mut mail = self.lock();
        mail.is_signalled = false;
        (take(&mut mail.woken), take(&mut mail.messages))
    }

    /// Nobody will answer any more.
    pub fn close(&self) {
        *self.lock() = Mail { is_closed: true, ..Mail::default() };
    }

    fn post(&self, add: impl FnOnce(&mut Mail)) {
        let mut mail = self.lock();
        add(&mut mail);
        if !std::mem::replace(&mut mail.is_signalled, true) {
            drop(mail);
            // This fails only if the event loop has ended.
            drop((&self.writer).write(&[0]));
        }
    }

    fn lock(&self) -> MutexGuard<'_, Mail> {
        self.mail.lock().unwrap()
    }
}

struct TaskWaker {
    pipe: Arc<Pipe>,
    task: usize,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.pipe.post(|mail| mail.woken.push(self.task));
    }
}
