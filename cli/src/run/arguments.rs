//! Parses mpirun's options and MCA parameters out of a command line, and skips the programs' arguments.

use std::ffi::{OsStr, OsString};

use anyhow::{Result, ensure};

/// mpirun's options that take no value.
const FLAGS: &str = "allow-run-as-root bind-to-core bind-to-socket bycore bynode byslot continuous crdebug d \
    debug debug-daemons debug-daemons-file debug-devel disable-recovery display-allocation display-devel-allocation \
    display-devel-map display-diffable-map display-map display-topo do-not-launch do-not-resolve \
    enable-instant-on-support enable-recovery fwd-mpirun-port get-stack-traces h help index-argv-by-rank \
    leave-session-attached merge-stderr-to-stdout no-aggregate-help nolocal nooversubscribe noprefix novm \
    output-proctable oversubscribe pernode preload-binary q quiet report-bindings report-child-jobs-separately \
    report-state-on-timeout s set-cwd-to-session-dir show-progress stop-in-app stop-in-init stop-on-exec tag-output \
    timestamp-output tv use-hwthread-cpus use-regexp v V verbose version xml";
const TANDEM_OPTIONS: [&str; 12] = [
    "against",
    "rounds",
    "node",
    "thread-multiple",
    "report",
    "profile",
    "stats",
    "transports",
    "interface",
    "ucx",
    "ucc",
    "cuda",
];

/// The name of an option of some subcommand, which was found among mpirun's arguments.
#[derive(Debug, thiserror::Error)]
#[error("--{0} is tandem's option: put it before mpirun's")]
pub struct MisplacedOption(pub String);

/// The location of an MCA parameter's value in the command line.
struct ParameterArgument {
    name: String,
    word_index: usize,
    /// The text before the value in that word: `OMPI_MCA_pml=` after `-x`, and empty after `--mca`.
    prefix: String,
}

pub struct MpirunArguments {
    words: Vec<OsString>,
    parameters: Vec<ParameterArgument>,
    /// The name, without dashes, and the value of each option that is not an MCA parameter.
    options: Vec<(String, String)>,
}

impl MpirunArguments {
    pub fn new(words: Vec<OsString>) -> Result<Self> {
        let texts: Vec<_> = words.iter().map(|word| word.to_string_lossy()).collect();
        let (mut parameters, mut options) = (Vec::new(), Vec::new());
        let mut index = 0;
        while let Some(word) = texts.get(index) {
            if !word.starts_with('-') || word == "--" {
                // A program. Its arguments extend to the next application context.
                index += texts[index..].iter().position(|word| word == ":").unwrap_or(texts.len()) + 1;
                continue;
            }
            let option = word.trim_start_matches('-');
            let (option, inline_value) =
                option.split_once('=').map_or((option, None), |(name, value)| (name, Some(value)));
            ensure!(!TANDEM_OPTIONS.contains(&option), MisplacedOption(option.into()));
            let next_word = texts.get(index + 1).map_or("", |word| word);
            let is_parameter = ["mca", "gmca", "omca", "gomca"].contains(&option)
                || (option == "prtemca" && next_word.starts_with("prte_"));
            if is_parameter && index + 2 < texts.len() {
                let name = next_word.to_owned();
                parameters.push(ParameterArgument { name, word_index: index + 2, prefix: String::new() });
            } else if let ("x", Some((variable, _))) = (option, next_word.split_once('='))
                && let Some(name) = variable.strip_prefix("OMPI_MCA_")
            {
                let prefix = format!("{variable}=");
                parameters.push(ParameterArgument { name: name.to_owned(), word_index: index + 1, prefix });
            } else {
                options.push((option.to_owned(), inline_value.unwrap_or(next_word).to_owned()));
            }
            let is_flag = next_word.starts_with('-') || FLAGS.split(' ').any(|flag| flag == option);
            index += match option {
                _ if option.ends_with("mca") => 3,
                _ if inline_value.is_some() || is_flag => 1,
                _ => 2,
            };
        }
        Ok(Self { words, parameters, options })
    }

    /// The name and value of each MCA parameter, in command-line order.
    pub fn parameters(&self) -> impl DoubleEndedIterator<Item = (String, String)> {
        self.parameters.iter().map(|ParameterArgument { name, word_index, prefix }| {
            (name.clone(), self.words[*word_index].to_string_lossy()[prefix.len()..].to_owned())
        })
    }

    /// Every value of the MCA parameter `name`.
    pub fn iter_parameter_values(&self, name: &str) -> impl Iterator<Item = String> {
        self.parameters().filter(move |parameter| parameter.0 == name).map(|(_, value)| value)
    }

    /// Every value of the options `names`, which are written without dashes.
    pub fn iter_option_values(&self, names: &'static [&str]) -> impl Iterator<Item = &str> {
        self.options.iter().filter(|(name, _)| names.contains(&name.as_str())).map(|(_, value)| value.as_str())
    }

    /// Replaces every value of the MCA parameter `name`.
    pub fn replace_parameter(&mut self, name: &str, value: &OsStr) {
        for parameter in self.parameters.iter().filter(|parameter| parameter.name == name) {
            self.words[parameter.word_index] = [parameter.prefix.as_ref(), value].into_iter().collect();
        }
    }

    pub fn into_words(self) -> Vec<OsString> {
        self.words
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_pml_values(line: &str) -> Vec<String> {
        MpirunArguments::new(line.split(' ').map(OsString::from).collect())
            .unwrap()
            .iter_parameter_values("pml")
            .collect()
    }

    #[test]
    fn parameters_are_found_in_every_application_context() {
        let line = "-n 2 --oversubscribe -mca pml a ./x : --np=1 -x OMPI_MCA_pml=b ./y";
        assert_eq!(parse_pml_values(line), ["a", "b"]);
        assert_eq!(parse_pml_values("--prtemca pml x --map-by core --gmca pml a ./x"), ["a"]);
    }

    #[test]
    fn program_arguments_are_not_parsed_as_mpirun_options() {
        assert!(parse_pml_values("-n 2 --tag-output ./x --mca pml a --stats").is_empty());
        assert!(parse_pml_values("-n 2 --mca pml").is_empty());
    }
}
