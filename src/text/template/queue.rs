//! Lists that a template changes in place, as Kimi's does with the ids of calls. minijinja's are fixed.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use minijinja::{
    Error, ErrorKind, State, Value,
    value::{Enumerator, Object, ObjectRepr, ValueKind, ValueOrKwargs, from_args},
};

use super::printing::invalid;

/// A list that a namespace was given empty. It takes only text and numbers, so it cannot hold itself.
#[derive(Debug, Default)]
struct Queue(Mutex<Vec<Value>>);

pub fn namespace(fields: Option<ValueOrKwargs>) -> Result<Value, Error> {
    let Some(fields) = fields else { return minijinja::functions::namespace(None) };
    let is_empty_list = |value: &Value| value.kind() == ValueKind::Seq && value.len() == Some(0);
    let field = |name: Value| {
        let value = fields.get_item(&name)?;
        Ok((name, if is_empty_list(&value) { Value::from_object(Queue::default()) } else { value }))
    };
    let fields: BTreeMap<_, _> = fields.try_iter()?.map(field).collect::<Result<_, Error>>()?;
    minijinja::functions::namespace(Some(Value::from_object(fields).into()))
}

impl Queue {
    fn items(&self) -> MutexGuard<'_, Vec<Value>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Object for Queue {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.items().get(key.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.items().len())
    }

    fn call_method(self: &Arc<Self>, _: &mut State, name: &str, arguments: &[Value]) -> Result<Value, Error> {
        let mut items = self.items();
        match (name, arguments) {
            ("append", [item]) if matches!(item.kind(), ValueKind::String | ValueKind::Number) => {
                items.push(item.clone());
                Ok(Value::from(()))
            }
            ("pop", _) => {
                let (place,): (Option<usize>,) = from_args(arguments)?;
                let place = place.or(items.len().checked_sub(1)).filter(|&place| place < items.len());
                Ok(items.remove(place.ok_or_else(|| invalid("pop index out of range"))?))
            }
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }
}
