//! Looks up the MCA parameters that the user or the site has set, in Open MPI's order of precedence.

use std::path::{Path, PathBuf};
use std::{env, fs};

use super::MpirunArguments;

pub struct McaParameter {
    pub name: String,
    pub value: String,
    /// Where it is set, for messages: "on the command line", for example.
    pub source: String,
}

/// All assignments, from the highest precedence to the lowest.
pub struct McaParameters(Vec<McaParameter>);

impl McaParameters {
    /// Reads the command line, the environment, `--tune` files, and the parameter files of Open MPI and PRRTE.
    pub fn load(arguments: &MpirunArguments, config_directory: &Path) -> Self {
        let mut parameters = Self(Vec::new());
        parameters.add("on the command line", arguments.parameters().rev());
        let variables = env::vars_os().filter_map(|(name, value)| {
            let name = name.to_str()?;
            let name = name.strip_prefix("OMPI_MCA_").or_else(|| name.strip_prefix("PRTE_MCA_"))?;
            Some((name.to_owned(), value.into_string().ok()?))
        });
        parameters.add("in the environment", variables);

        let home = env::home_dir().unwrap_or_default();
        let mut paths: Vec<_> = arguments.iter_option_values(&["tune"]).flat_map(split_paths).collect();
        match parameters.find(&["mca_base_param_files", "mca_param_files"]) {
            Some(files) => paths.extend(split_paths(&files.value)),
            None => {
                paths.extend([home.join(".openmpi/mca-params.conf"), config_directory.join("openmpi-mca-params.conf")]);
            }
        }
        paths.extend([home.join(".prte/mca-params.conf"), config_directory.join("prte-mca-params.conf")]);
        for path in paths {
            let text = read_text(&path);
            parameters.add(&format!("in {}", path.display()), text.lines().flat_map(parse_line).rev());
        }
        parameters
    }

    fn add(&mut self, source: &str, assignments: impl Iterator<Item = (String, String)>) {
        self.0.extend(assignments.map(|(name, value)| McaParameter { name, value, source: source.to_owned() }));
    }

    /// Returns the effective assignment of a parameter that has these synonyms.
    pub fn find(&self, synonyms: &[impl AsRef<str>]) -> Option<&McaParameter> {
        self.0.iter().find(|parameter| synonyms.iter().any(|name| name.as_ref() == parameter.name))
    }
}

pub fn split_paths(list: &str) -> impl Iterator<Item = PathBuf> {
    list.split(',').map(PathBuf::from)
}

/// Parses a line of a parameter file: `name = value`, or any number of `--mca name value`.
fn parse_line(line: &str) -> Vec<(String, String)> {
    let line = line.trim();
    let assignments = if line.starts_with('-') {
        let words: Vec<_> = line.split_whitespace().collect();
        let triples = words.array_windows().filter(|[option, _, _]| option.trim_start_matches('-') == "mca");
        triples.map(|&[_, name, value]| (name, value)).collect()
    } else {
        Vec::from_iter(line.split_once('=').filter(|_| !line.starts_with('#')))
    };
    assignments.iter().map(|(name, value)| (name.trim().into(), value.trim().trim_matches('"').into())).collect()
}

/// Returns the text of a file that Open MPI reads, which may be missing or have comments in any encoding.
pub fn read_text(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy_owned(fs::read(path).unwrap_or_default())
}
