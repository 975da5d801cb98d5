# bash completion for verbshim(1). Options and choices come from --help, so they cannot fall behind.
# shellcheck shell=bash

_verbshim_offer() {
  mapfile -t COMPREPLY < <(compgen -W "$1" -- "${COMP_WORDS[COMP_CWORD]}")
}

_verbshim_commands() { "$1" --help | sed -nE '/^Subcommands:/,/^$/ s/^  ([a-z-]+) .*/\1/p'; }

_verbshim_pids() { "$1" stats | grep -oE '^[0-9]+'; }

_verbshim_value() {
  local help=$1 option=$2 choices
  case $option in
    -d | --device) _verbshim_offer "$(command ls /sys/class/infiniband 2>/dev/null)" ;;
    --config | --check-config) compopt -o default 2>/dev/null ;;
    --pid) _verbshim_offer "$(_verbshim_pids "${COMP_WORDS[0]}")" ;;
    --program) mapfile -t COMPREPLY < <(compgen -c -- "${COMP_WORDS[COMP_CWORD]}") ;;
    *)
      choices=$(sed -n "/^  $option /,/^  -/ s/^ *Use \([a-z, ]* or [a-z]*\)\.$/\1/p" <<<"$help")
      choices=${choices/ or / }
      _verbshim_offer "${choices//,/}"
      ;;
  esac
}

_verbshim() {
  local command=${COMP_WORDS[1]} previous=${COMP_WORDS[COMP_CWORD - 1]} help index
  COMPREPLY=()
  if ((COMP_CWORD == 1)); then
    _verbshim_offer "$(_verbshim_commands "$1") --help --version"
    return
  elif [[ $command == help && ${COMP_WORDS[COMP_CWORD]} != -* ]]; then
    ((COMP_CWORD > 2)) || _verbshim_offer "$(_verbshim_commands "$1")"
    return
  fi
  for ((index = 2; index < COMP_CWORD; index++)); do
    if [[ $command =~ ^(run|status)$ && ${COMP_WORDS[index]} == -- ]]; then
      _command_offset $((index + 1))
      return
    fi
  done
  help=$("$1" "$command" --help 2>/dev/null)
  if [[ $previous == -* ]] && grep -qE -- "[ ,]$previous(,--[a-z-]+)? [A-Z]" <<<"$help"; then
    _verbshim_value "$help" "$previous"
  elif [[ $command == stats && ${COMP_WORDS[COMP_CWORD]} != -* ]]; then
    _verbshim_offer "$(_verbshim_pids "$1")"
  elif [[ $command =~ ^(enable|disable)$ && ${COMP_WORDS[COMP_CWORD]} != -* ]]; then
    compopt -o dirnames 2>/dev/null
  else
    _verbshim_offer "$(sed -nE 's/^  (-.,)?(--[a-z-]+).*/\2/p' <<<"$help")"
  fi
}

complete -F _verbshim verbshim
