"""What `/?` prints, by topic."""

TOPICS = {
    "": """\
Commands:
  /set            Change a setting of this chat
  /show           Show something about the model
  /list [PREFIX]  List the stored models
  /load MODEL     Switch to a model, or to a saved chat
  /save MODEL     Save this chat and its settings as a model
  /clear          Forget the conversation
  /bye            Leave
  /? TOPIC        Help on set, parameter, show or shortcuts

A message of several lines goes between \"\"\" and \"\"\".
For a model that takes them, the path of a .jpg, .png, .webp or .wav file attaches it.
""",
    "set": """\
Commands:
  /set parameter NAME VALUE     An option; see /? parameter
  /set system TEXT              The system prompt; \"\"\" for several lines
  /set format json, noformat    Answer in JSON, or by a JSON Schema given in place of json
  /set think [LEVEL], nothink   Think first: low, medium, high or max
  /set verbose, quiet           Timings after each reply
  /set wordwrap, nowordwrap     Wrap lines between words
  /set history, nohistory       Keep what is typed in ~/.ollama/history
""",
    "parameter": """\
Any PARAMETER of a Modelfile can be set. The usual ones:
  /set parameter temperature 0.2   Lower is more predictable
  /set parameter seed 1            Makes replies repeatable
  /set parameter top_k 40          Choose among this many tokens
  /set parameter top_p 0.9         Choose within this much probability
  /set parameter num_predict 200   The most tokens in a reply
  /set parameter num_ctx 8192      The most tokens in the whole chat
  /set parameter stop END "a b"    Texts that end a reply
""",
    "show": """\
Commands:
  /show info         Architecture, size and capabilities
  /show license      The licence
  /show modelfile    The Modelfile
  /show parameters   The model's parameters, and those set here
  /show system       The system prompt in use
  /show template     The template in use
""",
    "shortcuts": """\
Keys:
  Ctrl-A, Ctrl-E   Go to the start or the end of the line
  Alt-B, Alt-F     Go back or on by a word
  Ctrl-U, Ctrl-K   Delete up to the start or the end of the line
  Ctrl-W           Delete a word
  Up, Ctrl-R       Recall or search earlier lines
  Ctrl-G           Write the message in an editor
  Ctrl-L           Clear the screen
  Ctrl-C           Stop a reply, or drop what is typed
  Ctrl-D           Leave
""",
}
