//! Gathers the options of `serve` from the command line, the environment and a TOML file, which count in that order.
//!
//! Each source becomes the same plain map of options, and clap then parses that as a command line. So an option is
//! declared once, and means the same everywhere.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use super::args::{ServedArgs, ServerArgs};
use crate::printable::printable;
use crate::runtime::text_file;
use crate::{Error, Result};

/// The models share a GPU, so these hold for all of them.
const DEVICE_OPTIONS: [&str; 4] = ["device", "gpu-memory", "portable", "without"];
/// These belong to one model. With several, they can stand only in a model's own table.
const OWN_OPTIONS: [&str; 4] = ["name", "lora", "draft", "split"];
/// A key or a stop string may hold a comma, so their variables are not split at commas.
const UNSPLIT_OPTIONS: [&str; 2] = ["api-key", "stop"];

/// The values of options, by their long names.
type Options = BTreeMap<String, Vec<OsString>>;

/// The options that were given on the command line.
#[derive(Debug)]
pub struct CommandLine(Options);

pub struct Settings {
    pub server: ServerArgs,
    /// What holds for a model that has no options of its own.
    pub shared: ServedArgs,
    pub models: Vec<Model>,
}

/// A model that the operator has named.
pub struct Model {
    pub args: ServedArgs,
    /// Whether its own table gives its context or its format. A shared value is only for the models that can take it.
    pub has_own_context: bool,
    pub has_own_quant: bool,
}

fn command() -> Command {
    CommandLine::augment_args(Command::new("serve")).no_binary_name(true)
}

impl Args for CommandLine {
    fn augment_args(command: Command) -> Command {
        ServedArgs::augment_args(ServerArgs::augment_args(command)).mut_arg("model", |model| {
            let help = "A model to offer, as for `run`; may be repeated, and each is then loaded when it is asked for";
            model.action(ArgAction::Append).value_name("[NAME=]PATH|ID").help(help)
        })
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for CommandLine {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |option: &Arg| {
            let id = option.get_id().as_str();
            let values = matches.get_raw(id).filter(|_| matches.value_source(id) == Some(ValueSource::CommandLine))?;
            Some((option.get_long()?.into(), values.map(OsString::from).collect()))
        };
        Ok(Self(command().get_arguments().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|updated| self.0.extend(updated.0))
    }
}

impl CommandLine {
    /// Adds what the environment and the file say. `variable` gives an environment variable's value.
    pub fn settle(self, variable: impl Fn(&str) -> Option<OsString>) -> Result<Settings> {
        let mut options = from_environment(variable)?;
        options.extend(self.0);
        let mut tables = Vec::new();
        if let Some(file) = options.get("config").and_then(|files| files.first()).cloned() {
            let of_file;
            (of_file, tables) = read_file(file.as_ref())?;
            options = of_file.into_iter().chain(options).collect();
        }

        let (server, _) = parse(&options, "the options")?;
        let mut owns: Vec<Options> = options.remove("model").into_iter().flatten().map(own_options).collect();
        owns.extend(tables);
        if owns.is_empty() && !server.all {
            owns.push(Options::new());
        }
        let is_one = owns.len() == 1 && !server.all;
        if let Some(option) = OWN_OPTIONS.iter().find(|option| !is_one && options.contains_key(**option)) {
            let advice = "name a model with --model NAME=MODEL, and give it options in its table of the --config file";
            return Err(Error::request(format!("--{option} is for one model, and there are several; {advice}")));
        }
        let model = |own: Options| {
            let [has_own_context, has_own_quant] =
                ["context", "quant"].map(|option| is_one || own.contains_key(option));
            let (_, args) = parse(&options.clone().into_iter().chain(own).collect(), "the options")?;
            Ok(Model { args, has_own_context, has_own_quant })
        };
        let models = owns.into_iter().map(model).collect::<Result<_>>()?;
        Ok(Settings { server, shared: parse(&options, "the options")?.1, models })
    }
}

/// Splits a value of `--model`.
fn own_options(value: OsString) -> Options {
    let named = value.to_str().and_then(split_name);
    match named {
        Some((name, model)) => {
            Options::from([("name".into(), vec![name.into()]), ("model".into(), vec![model.into()])])
        }
        None => Options::from([("model".into(), vec![value])]),
    }
}

/// Splits `NAME=VALUE`, unless the whole is a path or an address.
pub fn split_name(text: &str) -> Option<(&str, &str)> {
    text.split_once('=').filter(|(name, _)| !Path::new(text).exists() && !name.contains('?'))
}

/// Each option has the variable `WARPWEFT_` with its name in capitals, such as `WARPWEFT_MAX_QUEUE`.
fn from_environment(variable: impl Fn(&str) -> Option<OsString>) -> Result<Options> {
    let mut options = Options::new();
    for option in command().get_arguments() {
        let Some(long) = option.get_long() else { continue };
        let name = format!("WARPWEFT_{}", long.to_uppercase().replace('-', "_"));
        // An empty key is refused, since the server would otherwise be open to all.
        let Some(value) = variable(&name).filter(|value| !value.is_empty() || long == "api-key") else { continue };
        let is_list = matches!(option.get_action(), ArgAction::Append) && !UNSPLIT_OPTIONS.contains(&long);
        let values = match value.to_str() {
            Some(text) if is_list => text.split(',').map(|part| part.trim().into()).collect(),
            _ => vec![value],
        };
        let own = Options::from([(long.to_owned(), values)]);
        parse(&own, &name)?;
        options.extend(own);
    }
    Ok(options)
}

/// Returns the options at the top of a TOML file, and those of each of its models.
fn read_file(path: &Path) -> Result<(Options, Vec<Options>)> {
    let (file, text) = (path.display().to_string(), text_file::read(path)?);
    // The error's own text would quote the line, which may hold a key.
    let mut top: toml::Table = text.parse().map_err(|cause: toml::de::Error| {
        let line = text[..cause.span().map_or(0, |span| span.start)].matches('\n').count() + 1;
        Error::request(format!("{file} is not valid TOML, at line {line}: {}", printable(cause.message())))
    })?;
    let mut models = Vec::new();
    let not_tables =
        || Error::request(format!("{file}: `models` must hold a table for each model, such as [models.chat]"));
    let tables = top.remove("models").unwrap_or(toml::Table::new().into());
    for (name, table) in tables.as_table().ok_or_else(not_tables)? {
        let place = format!("{file}, model {:?}", printable(name));
        let mut own = options_of(table.as_table().ok_or_else(not_tables)?, &place)?;
        let server = ServerArgs::augment_args(Command::new("serve"));
        let mut shared = server.get_arguments().filter_map(Arg::get_long).chain(DEVICE_OPTIONS);
        if let Some(option) = shared.find(|option| own.contains_key(*option)) {
            return Err(Error::request(format!("{place}: `{option}` holds for all models, and belongs at the top")));
        }
        for option in ["name", "model"] {
            if own.entry(option.into()).or_insert_with(|| vec![name.into()]).len() != 1 {
                return Err(Error::request(format!("{place}: `{option}` must be one string")));
            }
        }
        models.push(own);
    }
    Ok((options_of(&top, &file)?, models))
}

/// Errors start with `place`.
fn options_of(table: &toml::Table, place: &str) -> Result<Options> {
    let (command, mut options) = (command(), Options::new());
    for (key, value) in table {
        let refuse = |problem: &str| Error::request(format!("{place}: `{}` {problem}", printable(key)));
        let long = key.replace('_', "-");
        if long == "config" || !command.get_arguments().any(|option| option.get_long() == Some(&long)) {
            let quoting = if value.is_table() { "; a model's name with a dot in it needs quotes" } else { "" };
            return Err(refuse(&format!("is not an option of `warpweft serve`{quoting}")));
        }
        let spell = |value: &toml::Value| match value {
            toml::Value::String(text) => Ok(text.into()),
            toml::Value::Integer(number) => Ok(number.to_string().into()),
            toml::Value::Float(number) => Ok(number.to_string().into()),
            toml::Value::Boolean(is_on) => Ok(is_on.to_string().into()),
            _ => Err(refuse("must be a string, a number, true or false, or a list of those")),
        };
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        if options.insert(long, values.iter().map(spell).collect::<Result<_>>()?).is_some() {
            return Err(refuse("is there twice, with `-` and with `_`"));
        }
    }
    parse(&options, place).map(|_| options)
}

/// Errors start with `place`.
fn parse(options: &Options, place: &str) -> Result<(ServerArgs, ServedArgs)> {
    let (command, mut line) = (command(), Vec::new());
    for (long, value) in options.iter().flat_map(|(long, values)| values.iter().map(move |value| (long, value))) {
        let mut argument = OsString::from(format!("--{long}"));
        if command.get_arguments().any(|option| option.get_long() == Some(long) && option.get_action().takes_values()) {
            argument.extend(["=".as_ref(), value.as_os_str()]);
        } else if ["false", "0", "no", "off"].iter().any(|word| value.eq_ignore_ascii_case(word)) {
            continue;
        } else if !["true", "1", "yes", "on"].iter().any(|word| value.eq_ignore_ascii_case(word)) {
            return Err(Error::request(format!("{place}: `{long}` must be true or false")));
        }
        line.push(argument);
    }
    let read =
        |matches: ArgMatches| Ok((ServerArgs::from_arg_matches(&matches)?, ServedArgs::from_arg_matches(&matches)?));
    command.try_get_matches_from(line).and_then(read).map_err(|error| {
        let message = error.render().to_string();
        Error::request(format!("{place}: {}", message.lines().next().unwrap_or_default().trim_start_matches("error: ")))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Quant;

    fn settle(line: &str, variables: &[(&str, &str)], file: &str) -> Result<Settings> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("serve.toml");
        std::fs::write(&path, format!("\u{feff}{}", file.replace('\n', "\r\n"))).unwrap();
        let given = CommandLine::from_arg_matches(&command().get_matches_from(line.split_whitespace())).unwrap();
        given.settle(|name| match name {
            "WARPWEFT_CONFIG" => Some(path.clone().into()),
            _ => variables.iter().find(|(own, _)| *own == name).map(|(_, value)| value.into()),
        })
    }

    #[test]
    fn a_flag_beats_a_variable_which_beats_the_file_and_a_model_s_table_beats_all() {
        let file = "port = 1\nmax_queue = 1\nmax-body = '1kB'\nportable = true\n[models.\"a.b\"]\nquant = 'q4'\nstop = ['x', '-']";
        let variables = [
            ("WARPWEFT_PORT", "2"),
            ("WARPWEFT_MAX_QUEUE", "2"),
            ("WARPWEFT_API_KEY", "k,k"),
            ("WARPWEFT_MODEL", "n=o/r, o/s"),
        ];
        let Settings { server, models, .. } =
            settle("--port 3 --quant q8 --without f16,int8", &variables, file).unwrap();
        assert_eq!((server.port, server.max_queue, server.max_body, server.api_key), (3, 2, 1000, vec!["k,k".into()]));
        let found = models.iter().map(|it| (it.args.name.as_deref(), it.args.model.name(), it.args.model.quant));
        assert_eq!(
            Vec::from_iter(found),
            [(Some("n"), "o/r", Quant::Q8), (None, "o/s", Quant::Q8), (Some("a.b"), "a.b", Quant::Q4)]
        );
        assert!(models.iter().all(|it| it.args.model.portable && it.args.model.without.len() == 2));
        assert_eq!(models[2].args.defaults.read().unwrap().stop, ["x", "-"]);
    }

    #[test]
    fn a_refusal_names_its_source_and_quotes_no_key() {
        for (variable, file, expected) in [
            (("WARPWEFT_PORT", "high"), "", "WARPWEFT_PORT: invalid value 'high'"),
            (("WARPWEFT_API_KEY", ""), "", "WARPWEFT_API_KEY: "),
            (("WARPWEFT_ALL", "maybe"), "", "`all` must be true or false"),
            (("", ""), "\napi_key = secret", "serve.toml is not valid TOML, at line 2"),
            (("", ""), "prot = 1", "serve.toml: `prot` is not an option"),
            (("", ""), "port = [1, 2]", "cannot be used multiple times"),
            (("", ""), "top_k = 1\ntop-k = 2", "is there twice"),
            (("", ""), "[models.qwen3-0.6b]", "needs quotes"),
            (("", ""), "[models.a]\nport = 1", "model \"a\": `port` holds for all models"),
            (("WARPWEFT_ALL", "1"), "draft = 'ngram'", "--draft is for one model"),
        ] {
            let found = settle("", &[variable], file).err().unwrap().to_string();
            assert!(found.contains(expected) && !found.contains("secret"), "{found}");
        }
    }
}
